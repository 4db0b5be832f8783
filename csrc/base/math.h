// Elementary functions over lanes. tests/native/math_test.cpp checks the errors stated here.
#pragma once

#include "base/lanes.h"

namespace varlen {
inline namespace VARLEN_LANES {

inline constexpr double kLog2E = 1.4426950408889634074;
inline constexpr double kLn2 = 0.69314718055994530942;

template <Lane V>
inline constexpr bool kIsDouble = sizeof(Scalar<V>) == 8;

template <Lane V>
inline constexpr int kMantissaBits = kIsDouble<V> ? 52 : 23;

// c0 + c1 x + c2 x² + ...
template <Lane V, class... Rest>
VARLEN_INLINE V polynomial(V x, double c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat<V>(c0);
  } else {
    return fma(polynomial(x, rest...), x, splat<V>(c0));
  }
}

// A sum with this has no fraction bits left, and holds the rounded integer in its lowest bits.
template <Lane V>
inline constexpr Scalar<V> kRounder = kIsDouble<V> ? 0x1.8p52 : 0x1.8p23;

template <Lane V>
inline constexpr Scalar<V> kExponentBias = kIsDouble<V> ? 1023 : 127;

// 2ⁿ, from kRounder + kExponentBias + n.
template <Lane V>
VARLEN_INLINE V power_of_two(V rounded) {
  return reinterpret<V>(bits_of(rounded) << kMantissaBits<V>);
}

// x - n ln 2. The first part of ln 2 is so short that its product with n is exact.
template <Lane V>
VARLEN_INLINE V minus_multiple_of_ln2(V x, V n) {
  constexpr double kHigh = kIsDouble<V> ? 0x1.62e42feep-1 : 0x1.62e4p-1;
  constexpr double kLow = kIsDouble<V> ? 0x1.a39ef35793c76p-33 : kLn2 - kHigh;
  return fma(n, splat<V>(-kLow), fma(n, splat<V>(-kHigh), x));
}

// (eʳ - 1 - r) / r², for |r| <= ln 2 / 2.
template <Lane V>
VARLEN_INLINE V exp_remainder(V r) {
  if constexpr (kIsDouble<V>) {
    return polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                      1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  } else {
    return polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040);
  }
}

// Within 1.5 ULP for every input, subnormal results included; 2 ULP on CUDA.
template <Lane V>
VARLEN_INLINE V exp(V x) {
#ifdef __CUDA_ARCH__
  return ::exp(x);
#else
  constexpr Scalar<V> kLimit = kIsDouble<V> ? 750 : 105;
  constexpr Scalar<V> kBiased = kRounder<V> + kExponentBias<V>;
  x = at_most(at_least(x, splat<V>(-kLimit)), splat<V>(kLimit));
  const V n = fma(x, splat<V>(kLog2E), splat<V>(kRounder<V>)) - kRounder<V>;
  const V r = minus_multiple_of_ln2(x, n);
  const V near_one = fma(fma(exp_remainder(r), r, splat<V>(1)), r, splat<V>(1));
  // 2ⁿ in two factors, since it may itself be out of range.
  const V half = fma(n, splat<V>(0.5), splat<V>(kBiased));
  return near_one * power_of_two(half) * power_of_two(n - (half - kBiased) + kBiased);
#endif
}

// (atanh(s) / s - 1) / s² from z = s², for |s| <= 0.172.
template <Lane V>
VARLEN_INLINE V atanh_remainder(V z) {
  if constexpr (kIsDouble<V>) {
    return polynomial(z, 1. / 3, 1. / 5, 1. / 7, 1. / 9, 1. / 11, 1. / 13, 1. / 15, 1. / 17,
                      1. / 19, 1. / 21);
  } else {
    return polynomial(z, 1. / 3, 1. / 5, 1. / 7, 1. / 9);
  }
}

// Within 1.5 ULP for every input. log(0) is -inf, and the log of a negative number is NaN.
template <Lane V>
VARLEN_INLINE V log(V x) {
#ifdef __CUDA_ARCH__
  return ::log(x);
#else
  using S = Scalar<V>;
  const auto tiny = x < std::numeric_limits<S>::min();
  // x = 2ⁿ (1 + f), with 1 + f in [√½, √2).
  const Bits<V> root = bits_of(splat<V>(0.70710678118654752));
  const Bits<V> moved = bits_of(select(tiny, x * S{0x1p64}, x)) + (bits_of(splat<V>(1)) - root);
  const Bits<V> exponent = moved >> kMantissaBits<V>;
  const V f = reinterpret<V>(moved - (exponent << kMantissaBits<V>)+root) - S{1};
  const V n = reinterpret<V>(exponent | bits_of(splat<V>(kRounder<V>))) -
              (kRounder<V> + kExponentBias<V>)-select(tiny, splat<V>(64), V{});
  // log(1 + f) = 2 atanh(s), and 2s = f - sf.
  const V s = f / (f + S{2});
  const V z = s * s;
  const V result = minus_multiple_of_ln2(fma(s, fma(z + z, atanh_remainder(z), -f), f), -n);
  const V special = select(x < S{0}, splat<V>(std::numeric_limits<S>::quiet_NaN()),
                           select(x == S{0}, splat<V>(-kInfinity<V>), x));
  return select((x > S{0}) & (x < kInfinity<V>), result, special);
#endif
}

}  // namespace VARLEN_LANES
}  // namespace varlen
