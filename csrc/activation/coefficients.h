// Written by scripts/fit_coefficients.py. T is the type that the result is stored as.
#pragma once

#include "base/math.h"

namespace varlen::activation {
inline namespace VARLEN_LANES {

inline constexpr double kGeluRoot = 0.7517915246935645;

// 2ˣ, on [-0.5, 0.5].
// Relative error: 2.6e-06 for 16 bits.
template <Lane V>
VARLEN_INLINE V fitted_exp2(V x) {
  return polynomial(x, 0.999999285, 0.69312185, 0.240247145, 0.0559176877, 0.00957096554);
}

// eˣ, on [-0.347, 0.347].
// Relative error: 3.1e-09 for float.
template <Lane V>
VARLEN_INLINE V fitted_exp(V x) {
  return polynomial(x, 1, 1, 0.49999994, 0.166665211, 0.0416682586, 0.00836866908, 0.00138213625);
}

// 1 + x times this is (eˣ - 1) / x, on [-0.347, 0.347].
// Relative error: 2.1e-05 for 16 bits, 1.4e-08 for float.
template <class T, Lane V>
VARLEN_INLINE V fitted_expm1(V x) {
  if constexpr (sizeof(T) == 2) {
    return polynomial(x, 0.50001651, 0.167496279, 0.0416101739);
  } else {
    return polynomial(x, 0.49999997, 0.166665465, 0.041667439, 0.00836625136, 0.00138702756);
  }
}

// 1 + x times this is log(1 + x) / x, on [0, 1].
// Relative error: 9.6e-06 for 16 bits, 5.3e-09 for float.
template <class T, Lane V>
VARLEN_INLINE V fitted_log1p(V x) {
  if constexpr (sizeof(T) == 2) {
    return polynomial(x, -0.499539435, 0.326225758, -0.212403297, 0.103591613, -0.0247341376);
  } else {
    return polynomial(x, -0.499999315, 0.333304763, -0.249582469, 0.196937457, -0.153508499,
                      0.10673169, -0.057594087, 0.0201682653, -0.003310628);
  }
}

// 1 + x times this is (a + 2) Φ(-a) exp(a² / 2), in x = a / (a + 2), on [0, 0.879].
// Relative error: 3.4e-05 for 16 bits, 5.9e-09 for float.
template <class T, Lane V>
VARLEN_INLINE V fitted_gelu_value(V x) {
  if constexpr (sizeof(T) == 2) {
    return polynomial(x, -0.597370923, -0.167362377, -0.033274468, 0.349170268, -0.15187037);
  } else {
    return polynomial(x, -0.595769703, -0.191501081, 0.0841776952, 0.115217194, -0.0156377349,
                      0.221003965, -0.610052109, 0.949337423, -1.00588691, 0.581348538,
                      -0.133294076);
  }
}

// gelu'(-a) exp(a² / 2) / (kGeluRoot - a), in x = a / (a + 2), on [0, 0.879].
// Relative error: 6.0e-05 for 16 bits, 3.0e-08 for float.
template <class T, Lane V>
VARLEN_INLINE V fitted_gelu_slope(V x) {
  if constexpr (sizeof(T) == 2) {
    return polynomial(x, 0.665077984, -0.352037579, 0.0241756625, 0.0892640427, -0.0271137822);
  } else {
    return polynomial(x, 0.665077984, -0.353304833, 0.0368980058, 0.050611008, 0.0135342684,
                      -0.00577009469, 0.00175437203, -0.0209352244, 0.0110850297);
  }
}

}  // namespace VARLEN_LANES
}  // namespace varlen::activation
