// The loops behind every CPU activation: one that computes, and three that look results up.

// Interleaves the long chains of neighbouring vectors, as Clang does unasked: a fifth faster.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include <array>
#include <bit>

#include "activation/drivers.h"
#include "activation/forms.h"
#include "base/lanes_memory.h"

namespace varlen::activation {
namespace {

// Two vectors' worth of neighbouring elements. Each lane's place among them is no concern of an
// elementwise op, so bfloat16 is split into even and odd elements, which takes no shuffle.
template <class T>
VARLEN_INLINE void load_two(const T* source, Lanes<T>& first, Lanes<T>& second) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    Bits<Lanes<T>> words;
    __builtin_memcpy(&words, source, sizeof words);
    first = reinterpret<Lanes<T>>(words << 16);
    second = reinterpret<Lanes<T>>(words & 0xFFFF0000U);
  } else {
    first = load(source);
    second = load(source + kLanes<T>);
  }
}

// The given lanes of `a` followed by `b`.
template <int... kSource, class V>
VARLEN_INLINE V shuffled(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kSource...});
#endif
}

using Words = Bits<Lanes<float>>;
using Halves = Vector<uint16_t, 2 * kLanes<float>>;

// In each word, the low half of `low` and the high half of `high`.
VARLEN_INLINE Halves joined(Words low, Words high) {
#ifdef __AVX2__
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return shuffled<(kLane + kLane % 2 * kWidth<Halves>)...>(reinterpret<Halves>(low),
                                                             reinterpret<Halves>(high));
  }
  (std::make_integer_sequence<int, kWidth<Halves>>{});
#else
  return reinterpret<Halves>((low & 0xFFFFU) | (high & 0xFFFF0000U));
#endif
}

template <bool kExact, class T>
VARLEN_INLINE void store_two(T* target, Lanes<T> first, Lanes<T> second) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    Halves kept = joined(bits_of(first) >> 16, bits_of(second));
    if constexpr (!kExact) {
      // To nearest even, both vectors at once. This cannot carry out of a NaN: one that came from a
      // bfloat16, or that the processor made, has no bit set in its low half.
      const Halves cut = joined(bits_of(first), bits_of(second) << 16) | (kept & 1);
      using Signed = Vector<int16_t, kWidth<Halves>>;
      kept -= reinterpret<Halves>(reinterpret<Signed>(cut ^ 0x8000) > 0);
    }
    __builtin_memcpy(target, &kept, sizeof kept);
  } else {
    store(target, first);
    store(target + kLanes<T>, second);
  }
}

template <class T, class Pass>
struct Loop {
  // With AVX2, four chains at once are a tenth faster than two, while the registers hold them.
  static constexpr int kVectors = kLanes<T> == 8 && sizeof(T) < 8 && Pass::kIn < 4 ? 4 : 2;
  static_assert(kRunMultiple % (kVectors * kLanes<T>) == 0);

  static void run(const void* parameters, char* const* data, int64_t count) {
    const Pass pass(*static_cast<const Parameters*>(parameters));
    T* targets[Pass::kOut];
    const T* sources[Pass::kIn];
    for (int i = 0; i < Pass::kOut; ++i) targets[i] = reinterpret_cast<T*>(data[i]);
    for (int i = 0; i < Pass::kIn; ++i)
      sources[i] = reinterpret_cast<const T*>(data[Pass::kOut + i]);

    for (int64_t at = 0; at < count; at += kVectors * kLanes<T>) {
      Lanes<T> in[kVectors][Pass::kIn];
      Lanes<T> out[kVectors][Pass::kOut];
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; v += 2) {
        for (int i = 0; i < Pass::kIn; ++i)
          load_two(sources[i] + at + v * kLanes<T>, in[v][i], in[v + 1][i]);
      }
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) pass(in[v], out[v]);
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; v += 2) {
        for (int i = 0; i < Pass::kOut; ++i)
          store_two<Pass::kExact>(targets[i] + at + v * kLanes<T>, out[v][i], out[v + 1][i]);
      }
    }
  }
};

// Two neighbouring 16-bit patterns. One load and a shift leave the load ports to the lookups, which
// as single loads are faster than the gather instructions.
VARLEN_INLINE std::array<uint32_t, 2> pattern_pair(const char* source) {
  uint32_t word;
  __builtin_memcpy(&word, source, sizeof word);
  asm("" : "+r"(word));  // Keeps the compiler from making two loads of it again.
  return {word & 0xFFFFU, word >> 16};
}

// result = table[x]
void look_up(const void* entries, char* const* data, int64_t count) {
  static_assert(std::endian::native == std::endian::little);
  const auto* table = static_cast<const uint16_t*>(entries);
  char* target = data[0];
  const char* source = data[1];
#pragma GCC unroll 2
  for (int64_t at = 0; at < 2 * count; at += 16) {
    const auto [first, second] = pattern_pair(source + at);
    uint32_t start;
    __builtin_memcpy(&start, table + first, sizeof start);
    auto results = reinterpret<Vector<uint16_t, 8>>(Vector<uint32_t, 4>{start});
    results[1] = table[second];
    for (int pair = 1; pair < 4; ++pair) {
      const auto [even, odd] = pattern_pair(source + at + 4 * pair);
      results[2 * pair] = table[even];
      results[2 * pair + 1] = table[odd];
    }
    __builtin_memcpy(target + at, &results, sizeof results);
  }
}

// The patterns behind two vectors, in load_two's order.
template <class T>
class Patterns {
 public:
  VARLEN_INLINE explicit Patterns(const char* source) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<T>; ++i) pairs_[i] = pattern_pair(source + 4 * i);
  }

  VARLEN_INLINE uint32_t operator()(int vector, int lane) const {
    const int element = std::is_same_v<T, BFloat16> ? 2 * lane + vector : vector * kLanes<T> + lane;
    return pairs_[element / 2][element % 2];
  }

 private:
  std::array<uint32_t, 2> pairs_[kLanes<T>];
};

template <class T, int... kLane>
VARLEN_INLINE Lanes<T> factors_of(const float* table, const Patterns<T>& patterns, int vector,
                                  std::integer_sequence<int, kLane...> /*lanes*/) {
  return Lanes<T>{table[patterns(vector, kLane)]...};
}

// result = table[x] * y: a backward pass, or a gated forward one.
template <class T>
void look_up_and_multiply(const void* entries, char* const* data, int64_t count) {
  constexpr std::make_integer_sequence<int, kLanes<T>> kAll;
  const auto* table = static_cast<const float*>(entries);
  T* target = reinterpret_cast<T*>(data[0]);
  const char* source = data[1];
  const T* factors = reinterpret_cast<const T*>(data[2]);
  for (int64_t at = 0; at < count; at += 2 * kLanes<T>) {
    const Patterns<T> patterns(source + 2 * at);
    Lanes<T> y[2];
    load_two(factors + at, y[0], y[1]);
    store_two<false>(target + at, factors_of(table, patterns, 0, kAll) * y[0],
                     factors_of(table, patterns, 1, kAll) * y[1]);
  }
}

// A value and a slope are fetched as one double. Of each four lanes, two go to `low` and two to
// `high`, so that parting values from slopes is one shuffle within 16 bytes.
template <class T, int... kPair, int... kLane>
VARLEN_INLINE std::array<Lanes<T>, 2> values_and_slopes_of(
    const double* table, const Patterns<T>& patterns, int vector,
    std::integer_sequence<int, kPair...> /*pairs*/,
    std::integer_sequence<int, kLane...> /*lanes*/) {
  const auto low =
      reinterpret<Lanes<T>>(Lanes<double>{table[patterns(vector, kPair / 2 * 4 + kPair % 2)]...});
  const auto high = reinterpret<Lanes<T>>(
      Lanes<double>{table[patterns(vector, kPair / 2 * 4 + kPair % 2 + 2)]...});
  return {shuffled<(kLane % 4 / 2 * kLanes<T> + kLane / 4 * 4 + kLane % 2 * 2)...>(low, high),
          shuffled<(kLane % 4 / 2 * kLanes<T> + kLane / 4 * 4 + kLane % 2 * 2 + 1)...>(low, high)};
}

// A gated backward pass, from a table of values and slopes.
template <class T>
void look_up_gated(const void* entries, char* const* data, int64_t count) {
  const auto* table = static_cast<const double*>(entries);
  T* gate_grads = reinterpret_cast<T*>(data[0]);
  T* up_grads = reinterpret_cast<T*>(data[1]);
  const char* gates = data[2];
  const T* ups = reinterpret_cast<const T*>(data[3]);
  const T* grads = reinterpret_cast<const T*>(data[4]);
  for (int64_t at = 0; at < count; at += 2 * kLanes<T>) {
    constexpr std::make_integer_sequence<int, kLanes<double>> kPairs;
    constexpr std::make_integer_sequence<int, kLanes<T>> kAll;
    const Patterns<T> patterns(gates + 2 * at);
    const auto [value0, slope0] = values_and_slopes_of(table, patterns, 0, kPairs, kAll);
    const auto [value1, slope1] = values_and_slopes_of(table, patterns, 1, kPairs, kAll);
    Lanes<T> up[2];
    Lanes<T> grad[2];
    load_two(ups + at, up[0], up[1]);
    load_two(grads + at, grad[0], grad[1]);
    store_two<false>(gate_grads + at, up[0] * slope0 * grad[0], up[1] * slope1 * grad[1]);
    store_two<false>(up_grads + at, value0 * grad[0], value1 * grad[1]);
  }
}

}  // namespace

template <>
TableKernels find_table_kernels<kCpuLevel>(const Op& op) {
  // The two 16-bit types are computed alike, so one set of loops over floats fills both's tables.
  const auto unrounded = [&](bool backward) {
    return find_in<Loop, float>(SmoothForms<Half>{}, Op{op.name, 1, backward});
  };
  const RunKernel fill = unrounded(op.backward);
  const bool half = op.dtype == DType::f16;
  if (fill == nullptr) return {};
  if (op.inputs == 1 && !op.backward) return {{find_kernel<Loop>(op)}, look_up, true};
  if (op.inputs == 1 || !op.backward)
    return {{fill}, half ? look_up_and_multiply<Half> : look_up_and_multiply<BFloat16>};
  return {{unrounded(false), fill}, half ? look_up_gated<Half> : look_up_gated<BFloat16>};
}

template <>
RunKernel find_run_kernel<kCpuLevel>(const Op& op) {
  return find_kernel<Loop>(op);
}

}  // namespace varlen::activation
