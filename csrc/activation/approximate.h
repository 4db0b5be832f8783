// The functions that the activations are made of, each as precise as a result stored as T needs.
//
// For 16 bits the relative errors are below 1e-4, a fifth of half a float16 ULP. For float they are
// about 1 ULP. float64 is there to check gradients, and takes libm where that is simplest.
//
// One float takes the GPU's route on the host as well, so that tests can check it without a GPU.
#pragma once

#include "activation/coefficients.h"
#include "base/math.h"

namespace varlen::activation {
inline namespace VARLEN_LANES {

template <class T>
inline constexpr bool kIs16Bit = sizeof(T) == 2;

// Exponentials come multiplied by this, so that they stay normal numbers for as long as an
// activation's result is not yet zero.
inline constexpr float kBoost = 0x1p40F;
inline constexpr float kUnboost = 0x1p-40F;
inline constexpr int kBoostBits = 40;

// Even 1,000 times exp(-kDecayLimit) rounds to zero.
template <Lane V>
inline constexpr Scalar<V> kDecayLimit = kIsDouble<V> ? 756 : 114;

// The GPU's one-instruction forms: within 2 ULP, for normal arguments and results only.
VARLEN_INLINE float quick_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp2(x);
#endif
}

template <Lane V>
VARLEN_INLINE V quick_reciprocal(V x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0F / x;
#endif
}

// a * b + c with one rounding, even where there is no such instruction (for float only).
template <Lane V>
VARLEN_INLINE V exact_fma(V a, V b, V c) {
  if constexpr (kWidth<V> == 1) {
    return std::fma(a, b, c);
#if defined(VARLEN_X86_LANES) && !defined(__FMA__)
  } else if constexpr (!kIsDouble<V>) {
    using Wide = Vector<double, kWidth<V>>;
    const Wide product = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
    return __builtin_convertvector(product + __builtin_convertvector(c, Wide), V);
#endif
  } else {
    return fma(a, b, c);
  }
}

// a / b, for a b whose reciprocal is a normal number.
template <class T, Lane V>
VARLEN_INLINE V quotient(V a, V b) {
  if constexpr (kIs16Bit<T>) {
    return a * quick_reciprocal(b);
  } else if constexpr (std::is_same_v<V, float>) {
    const V reciprocal = quick_reciprocal(b);
    const V guess = a * reciprocal;
    return exact_fma(exact_fma(-guess, b, a), reciprocal, guess);
  } else {
    return a / b;
  }
}

// x as n ln 2 + rest, with `power` = 2ⁿ⁺ᵏ.
template <Lane V>
struct Reduced {
  V n;
  V power;
};

template <int kExtraBits, Lane V>
VARLEN_INLINE Reduced<V> nearest_multiple_of_ln2(V x) {
  constexpr Scalar<V> kShift = kRounder<V> + kExponentBias<V> + kExtraBits;
  const V shifted = fma(x, splat<V>(kLog2E), splat<V>(kShift));
  return {shifted - kShift, power_of_two(shifted)};
}

// kBoost exp(x + low), for -kDecayLimit <= x <= 50. `low` is what rounding took from x: an error
// of one ULP in x would be up to 64 ULP in the result. 16-bit results don't need it.
template <class T, Lane V, class... Low>
VARLEN_INLINE V boosted_exp(V x, [[maybe_unused]] Low... low) {
  if constexpr (kIsDouble<V>) {
    const V half = exp(x * 0.5 + (low + ... + V{}) * 0.5);
    return half * double{kBoost} * half;
  } else if constexpr (kIs16Bit<T> && kWidth<V> == 1) {
    return quick_exp2(exact_fma(x, splat<V>(kLog2E), splat<V>(kBoostBits)));
  } else {
    const auto [n, power] = nearest_multiple_of_ln2<kBoostBits>(x);
    if constexpr (kIs16Bit<T>) return fitted_exp2(fma(x, splat<V>(kLog2E), -n)) * power;
    return fitted_exp((minus_multiple_of_ln2(x, n) + ... + low)) * power;
  }
}

// Below this, exp(x) - 1 rounds to -1.
inline constexpr float kExpm1Limit = 40;

// exp(x) - 1, for -kExpm1Limit <= x <= 0.
template <class T, Lane V>
VARLEN_INLINE V expm1(V x) {
  const auto [n, power] = nearest_multiple_of_ln2<0>(x);
  const V r = kIs16Bit<T> ? fma(n, splat<V>(-kLn2), x) : minus_multiple_of_ln2(x, n);
  V ratio;
  if constexpr (kIsDouble<V>) {
    ratio = exp_remainder(r);
  } else {
    ratio = fitted_expm1<T>(r);
  }
  return fma(power, fma(r * r, ratio, r), power - 1.0F);
}

// kBoost log(1 + t) from kBoost t, for 0 <= t <= 1.
template <class T, Lane V>
VARLEN_INLINE V boosted_log1p(V boosted) {
  const V t = boosted * kUnboost;
  if constexpr (kIsDouble<V>) {
    return select(t < 0x1p-60, boosted,
                  each_lane(
                      t, [](double y) { return std::log1p(y); }) *
                      kBoost);
  } else {
    return fma(boosted * t, fitted_log1p<T>(t), boosted);
  }
}

}  // namespace VARLEN_LANES
}  // namespace varlen::activation
