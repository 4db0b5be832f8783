// The one loop behind every CPU activation.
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

  static void run(const Parameters& parameters, char* const* data, int64_t count) {
    const Pass pass(parameters);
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

}  // namespace

template <>
RunKernel find_run_kernel<kCpuLevel>(const Op& op) {
  return find_kernel<Loop>(op);
}

}  // namespace varlen::activation
