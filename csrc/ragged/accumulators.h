// Each fold, written once over a lane type V for every device. An accumulator has
//
//   kNeutral       the input that changes nothing
//   add(x, y)      takes in some rows
//   merge(later)   takes in another accumulator's rows
//   result(n)      for a reduction over n rows
//   seal, map      for a row for each token: seal() once all is added, then map() on each row
//
// A running sum (kRunning) maps its rows in order, starting from the rows before them.
// kCoarse says that the data has 16 bits, so that a rougher exp does no harm.
#pragma once

#include <limits>
#include <type_traits>

#include "base/error.h"
#include "base/math.h"
#include "ragged/fold.h"

// nvcc unrolls short loops by itself, and GCC only those with short bodies.
#ifdef __CUDACC__
#define VARLEN_UNROLL_ROWS
#else
#define VARLEN_UNROLL_ROWS _Pragma("GCC unroll 8")
#endif

namespace varlen::ragged {
inline namespace VARLEN_LANES {

// Replaces each x <= 0 by eˣ. A result below the least normal number may be 0. The relative error
// in float is under (2 + |x| / 4) 2⁻²³; the rounding of the difference that x is adds as much.
template <bool kCoarse, int kCount, Lane V>
VARLEN_INLINE void decay_all(V* x) {
  if constexpr (kWidth < V >> 1 && !kIsDouble<V>) {
    // Stage by stage over a few vectors: one long chain after another leaves a CPU half idle.
    constexpr int kNow = kCount < 4 ? kCount : 4;
    constexpr float kBiased = kRounder<V> + kExponentBias<V>;
    constexpr float kMinimax[] = {0.00967151297F, 0.0555073375F, 0.240222421F, 0.693146978F, 1};
    V rounded[kNow];
    V power[kNow];
    VARLEN_UNROLL_ROWS
    for (int k = 0; k < kNow; ++k) {
      x[k] = at_least(x[k], splat<V>(-88));  // whose power of two has the bits of 0
      rounded[k] = varlen::fma(x[k], splat<V>(kLog2E), splat<V>(kBiased));
      x[k] = varlen::fma(x[k], splat<V>(kLog2E), kBiased - rounded[k]);
      power[k] = splat<V>(0.00132647274F);
    }
    VARLEN_UNROLL_ROWS
    for (const float coefficient : kMinimax) {
      VARLEN_UNROLL_ROWS
      for (int k = 0; k < kNow; ++k) power[k] = varlen::fma(power[k], x[k], splat<V>(coefficient));
    }
    VARLEN_UNROLL_ROWS
    for (int k = 0; k < kNow; ++k) x[k] = power[k] * power_of_two(rounded[k]);
    if constexpr (kCount > kNow) decay_all<kCoarse, kCount - kNow>(x + kNow);
  } else {
    VARLEN_UNROLL_ROWS
    for (int k = 0; k < kCount; ++k) {
#ifdef __CUDA_ARCH__
      if constexpr (kCoarse) {
        x[k] *= static_cast<float>(kLog2E);
        asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x[k]));
        continue;
      }
#endif
      x[k] = varlen::exp(x[k]);
    }
  }
}

template <bool kCoarse, Lane V>
VARLEN_INLINE V decay(V x) {
  decay_all<kCoarse, 1>(&x);
  return x;
}

// Joins x[kFirst, kFirst + kCount) as a tree: short chains of dependence, and less rounding.
template <int kCount, int kFirst = 0, class V, class Join>
VARLEN_INLINE V join_all(const V* x, Join join) {
  if constexpr (kCount == 1) {
    return x[kFirst];
  } else {
    constexpr int kHalf = kCount / 2;
    return join(join_all<kHalf, kFirst>(x, join),
                join_all<kCount - kHalf, kFirst + kHalf>(x, join));
  }
}

struct Plus {
  template <class S>
  static constexpr S kNeutral = 0;
  template <class V>
  VARLEN_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

struct Times {
  template <class S>
  static constexpr S kNeutral = 1;
  template <class V>
  VARLEN_INLINE V operator()(V a, V b) const {
    return a * b;
  }
};

template <bool kLargest>
struct Extreme {
  template <class S, class Limits = std::numeric_limits<S>>
  static constexpr S kNeutral = Limits::has_infinity ? Limits::infinity() * (kLargest ? -1 : 1)
                                : kLargest           ? Limits::lowest()
                                                     : Limits::max();
  template <class V>
  VARLEN_INLINE V operator()(V a, V b) const {
    if constexpr (std::is_integral_v<V>) {
      return (a > b) == kLargest ? a : b;
    } else {
      return kLargest ? maximum(a, b) : minimum(a, b);
    }
  }
};

struct Defaults {
  static constexpr bool kReduces = false;
  static constexpr bool kMaps = false;
  static constexpr bool kRunning = false;
  static constexpr bool kTakesTwo = false;
};

template <class V, class Join>
struct Reduction : Defaults {
  static constexpr bool kReduces = true;
  static constexpr Scalar<V> kNeutral = Join::template kNeutral<Scalar<V>>;
  V value;

  VARLEN_INLINE void reset() { value = V{} + kNeutral; }
  template <bool kCoarse, int kCount>
  VARLEN_INLINE void add(const V (&x)[kCount], const V* /*y*/, FoldKind /*kind*/) {
    value = Join{}(value, join_all<kCount>(x, Join{}));
  }
  VARLEN_INLINE void merge(const Reduction& later) { value = Join{}(value, later.value); }
  VARLEN_INLINE V result(int64_t rows, FoldKind kind) const {
    if constexpr (std::is_same_v<Join, Plus> && Lane<V>) {
      if (kind == FoldKind::mean && rows > 0) return value / static_cast<Scalar<V>>(rows);
    }
    return value;
  }
};

template <class V>
using Sum = Reduction<V, Plus>;
template <class V>
using Product = Reduction<V, Times>;
template <class V>
using Largest = Reduction<V, Extreme<true>>;
template <class V>
using Smallest = Reduction<V, Extreme<false>>;

template <class V>
struct RunningSum : Sum<V> {
  static constexpr bool kReduces = false;
  static constexpr bool kMaps = true;
  static constexpr bool kRunning = true;

  VARLEN_INLINE void seal(FoldKind /*kind*/) {}
  template <bool kCoarse>
  VARLEN_INLINE V map(V x, V /*y*/, FoldKind /*kind*/) {
    return this->value += x;
  }
};

// logsumexp, softmax and log_softmax: the sum of exp(x - peak), rescaled whenever the peak rises.
template <class V>
struct Exponentials : Defaults {
  static constexpr bool kReduces = true;
  static constexpr bool kMaps = true;
  static constexpr Scalar<V> kNeutral = -kInfinity<V>;
  V peak;  // never -inf, so that rows of -inf give 0 and not NaN
  V sum;

  VARLEN_INLINE void reset() {
    peak = splat<V>(std::numeric_limits<Scalar<V>>::lowest());
    sum = V{};
  }
  template <bool kCoarse, int kCount>
  VARLEN_INLINE void add(const V (&x)[kCount], const V* /*y*/, FoldKind /*kind*/) {
    const V higher = maximum(peak, join_all<kCount>(x, Extreme<true>{}));
    V terms[kCount];
    VARLEN_UNROLL_ROWS
    for (int k = 0; k < kCount; ++k) terms[k] = x[k] - higher;
    decay_all<kCoarse, kCount>(terms);
    sum = varlen::fma(sum, decay<kCoarse>(peak - higher), join_all<kCount>(terms, Plus{}));
    peak = higher;
  }
  VARLEN_INLINE void merge(const Exponentials& later) {
    const V scale = decay<false>(-varlen::abs(peak - later.peak));
    const auto rises = later.peak > peak;
    sum = varlen::fma(select(rises, sum, later.sum), scale, select(rises, later.sum, sum));
    peak = maximum(peak, later.peak);
  }
  VARLEN_INLINE V result(int64_t /*rows*/, FoldKind /*kind*/) const {
    return select(peak == kInfinity<V>, peak, peak + varlen::log(sum));
  }
  VARLEN_INLINE void seal(FoldKind kind) {
    sum = kind == FoldKind::softmax ? Scalar<V>{1} / sum : varlen::log(sum);
  }
  template <bool kCoarse>
  VARLEN_INLINE V map(V x, V /*y*/, FoldKind kind) const {
    return kind == FoldKind::softmax ? decay<kCoarse>(x - peak) * sum : x - peak - sum;
  }
};

// The gradients of softmax and log_softmax, from their result x and its gradient y.
template <class V>
struct SoftmaxGradient : Sum<V> {
  static constexpr bool kReduces = false;
  static constexpr bool kMaps = true;
  static constexpr bool kTakesTwo = true;

  template <bool kCoarse, int kCount>
  VARLEN_INLINE void add(const V (&x)[kCount], const V* y, FoldKind kind) {
    V terms[kCount];
    VARLEN_UNROLL_ROWS
    for (int k = 0; k < kCount; ++k) terms[k] = kind == FoldKind::softmax_grad ? x[k] * y[k] : y[k];
    this->value += join_all<kCount>(terms, Plus{});
  }
  VARLEN_INLINE void seal(FoldKind /*kind*/) {}
  template <bool kCoarse>
  VARLEN_INLINE V map(V x, V y, FoldKind kind) const {
    const V total = this->value;
    return kind == FoldKind::softmax_grad ? x * (y - total) : y - decay<kCoarse>(x) * total;
  }
};

// Calls Driver<Accumulator, T>::run(arguments...), where T is the type stored. Integers are summed
// and multiplied as unsigned, so that they wrap round as torch's do.
template <template <template <class> class, class> class Driver, class... Arguments>
auto with_accumulator(FoldKind kind, DType dtype, const Arguments&... arguments) {
  const auto run = [&]<class T>(std::type_identity<T>) {
    using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
    switch (kind) {
      case FoldKind::sum:
        return Driver<Sum, Wrapping>::run(arguments...);
      case FoldKind::prod:
        return Driver<Product, Wrapping>::run(arguments...);
      case FoldKind::max:
        return Driver<Largest, T>::run(arguments...);
      case FoldKind::min:
        return Driver<Smallest, T>::run(arguments...);
      case FoldKind::cumsum:
      case FoldKind::reverse_cumsum:
        return Driver<RunningSum, Wrapping>::run(arguments...);
      default:
        if constexpr (std::is_integral_v<T>) {
          fail("the dtype must be a floating-point one");
        } else {
          if (kind == FoldKind::mean) return Driver<Sum, T>::run(arguments...);
          if (takes_two(kind)) return Driver<SoftmaxGradient, T>::run(arguments...);
          return Driver<Exponentials, T>::run(arguments...);
        }
    }
  };
  return dtype == DType::i64 ? run(std::type_identity<int64_t>{}) : with_float_type(dtype, run);
}

}  // namespace VARLEN_LANES
}  // namespace varlen::ragged
