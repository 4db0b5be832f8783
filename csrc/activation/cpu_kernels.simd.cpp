// The loops behind every CPU activation: one that computes, and two that look results up.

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

template <bool kExact, class T>
VARLEN_INLINE void store_two(T* target, Lanes<T> first, Lanes<T> second) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    // Rounding cannot carry out of a NaN here: one that came from a bfloat16, or that the processor
    // made, has no bit set in its low half.
    const auto rounded = [](Bits<Lanes<T>> bits) {
      return kExact ? bits : bits + 0x7FFFU + (bits >> 16 & 1U);
    };
    const auto words = rounded(bits_of(first)) >> 16 | (rounded(bits_of(second)) & 0xFFFF0000U);
    __builtin_memcpy(target, &words, sizeof words);
  } else {
    store(target, first);
    store(target + kLanes<T>, second);
  }
}

template <class T, class Pass>
struct Loop {
  static_assert(kRunMultiple % (2 * kLanes<T>) == 0);

  static void run(const void* parameters, char* const* data, int64_t count) {
    const Pass pass(*static_cast<const Parameters*>(parameters));
    T* targets[Pass::kOut];
    const T* sources[Pass::kIn];
    for (int i = 0; i < Pass::kOut; ++i) targets[i] = reinterpret_cast<T*>(data[i]);
    for (int i = 0; i < Pass::kIn; ++i)
      sources[i] = reinterpret_cast<const T*>(data[Pass::kOut + i]);

    for (int64_t at = 0; at < count; at += 2 * kLanes<T>) {
      Lanes<T> in[2][Pass::kIn];
      Lanes<T> out[2][Pass::kOut];
      for (int i = 0; i < Pass::kIn; ++i) load_two(sources[i] + at, in[0][i], in[1][i]);
      pass(in[0], out[0]);
      pass(in[1], out[1]);
      for (int i = 0; i < Pass::kOut; ++i)
        store_two<Pass::kExact>(targets[i] + at, out[0][i], out[1][i]);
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

// result = table[x] * y: a backward pass, or a gated forward one.
template <class T>
void look_up_and_multiply(const void* entries, char* const* data, int64_t count) {
  const auto* table = static_cast<const float*>(entries);
  T* target = reinterpret_cast<T*>(data[0]);
  const char* source = data[1];
  const T* factors = reinterpret_cast<const T*>(data[2]);
  for (int64_t at = 0; at < count; at += 2 * kLanes<T>) {
    const auto found = [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      const std::array<uint32_t, 2> pairs[] = {pattern_pair(source + 2 * at + 4 * kLane)...};
      // In load_two's order.
      const auto entry = [&](int half, int lane) {
        const int element = std::is_same_v<T, BFloat16> ? 2 * lane + half : half * kLanes<T> + lane;
        return table[pairs[element / 2][element % 2]];
      };
      return std::array{Lanes<T>{entry(0, kLane)...}, Lanes<T>{entry(1, kLane)...}};
    }
    (std::make_integer_sequence<int, kLanes<T>>{});
    Lanes<T> first;
    Lanes<T> second;
    load_two(factors + at, first, second);
    store_two<false>(target + at, found[0] * first, found[1] * second);
  }
}

}  // namespace

template <>
TableKernels find_table_kernels<kCpuLevel>(const Op& op) {
  // The two 16-bit types are computed alike, so one set of loops over floats fills both's tables.
  const Op unary{op.name, 1, op.backward};
  const RunKernel unrounded = find_in<Loop, float>(SmoothForms<Half>{}, unary);
  if (unrounded == nullptr || (op.inputs > 1 && op.backward)) return {};
  if (op.inputs == 1 && !op.backward) return {find_kernel<Loop>(op), look_up, true};
  return {unrounded,
          op.dtype == DType::f16 ? look_up_and_multiply<Half> : look_up_and_multiply<BFloat16>};
}

template <>
RunKernel find_run_kernel<kCpuLevel>(const Op& op) {
  return find_kernel<Loop>(op);
}

}  // namespace varlen::activation
