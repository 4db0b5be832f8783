// The activations that have an exponential in them. T is the type that results are stored as.
//
// Each is written in a form that does not cancel, and on a clamped x, so that it never overflows
// and gives the limits at ±inf.
#pragma once

#include <string_view>

#include "activation/activation.h"
#include "activation/approximate.h"

namespace varlen::activation {
inline namespace VARLEN_LANES {

template <Lane V>
VARLEN_INLINE V magnitude_up_to(V x, Scalar<V> limit) {
  return at_most(abs(x), splat<V>(limit));
}

template <Lane V>
VARLEN_INLINE V between(V x, Scalar<V> low, Scalar<V> high) {
  return at_most(at_least(x, splat<V>(low)), splat<V>(high));
}

// From here on σ rounds to 1, and the slope of x σ(x) does too.
inline constexpr float kSaturation = 42;

// The logistic function σ at a z from -kDecayLimit to kSaturation.
template <class T, Lane V>
struct Logistic {
  V rise;  // kBoost exp(z)

  VARLEN_INLINE V over_sum(V x) const { return quotient<T>(x, rise + kBoost); }

  // For z <= 0: σ(-z) where `sign` is positive, else σ(z). Near 1, rise / (rise + 1) would go up
  // and down by a ULP.
  VARLEN_INLINE V value(V sign) const {
    return over_sum(select(sign > 0.0F, splat<V>(kBoost), rise));
  }

  // For z <= 0. The slope is even.
  VARLEN_INLINE V slope() const {
    const V sum = fma(rise, rise + 2 * kBoost, splat<V>(kBoost * kBoost));
    return quotient<T>(rise * kBoost, sum);
  }

  // x σ(z(x)).
  VARLEN_INLINE V gate(V x) const { return over_sum(x * rise); }

  // The slope of `gate`, from x z'(x).
  VARLEN_INLINE V gate_slope(V x_dz) const {
    return over_sum(rise) * fma(x_dz, over_sum(splat<V>(kBoost)), splat<V>(1));
  }
};

template <class T, Lane V, class... Low>
VARLEN_INLINE Logistic<T, V> logistic(V z, Low... low) {
  return {boosted_exp<T>(z, low...)};
}

template <class T>
struct Sigmoid {
  static constexpr std::string_view kName = "sigmoid";

  template <Lane V>
  VARLEN_INLINE V value(V x) const {
    return logistic<T>(-magnitude_up_to(x, kDecayLimit<V>)).value(x);
  }
  template <Lane V>
  VARLEN_INLINE V slope(V x) const {
    return logistic<T>(-magnitude_up_to(x, kDecayLimit<V>)).slope();
  }
};

template <class T>
struct Tanh {
  static constexpr std::string_view kName = "tanh";

  template <Lane V>
  VARLEN_INLINE V value(V x) const {
    const V m = expm1<T>(magnitude_up_to(x, kExpm1Limit / 2) * -2.0F);
    return copysign(quotient<T>(m, m + 2.0F), x);
  }
  template <Lane V>
  VARLEN_INLINE V slope(V x) const {
    return Sigmoid<T>().slope(x + x) * 4.0F;
  }
};

template <class T>
struct Silu {
  static constexpr std::string_view kName = "silu";

  template <Lane V>
  VARLEN_INLINE V value(V x) const {
    const V z = between(x, -kDecayLimit<V>, kSaturation);
    return select(x > kSaturation, x, logistic<T>(z).gate(z));
  }
  template <Lane V>
  VARLEN_INLINE V slope(V x) const {
    const V z = between(x, -kDecayLimit<V>, kSaturation);
    return logistic<T>(z).gate_slope(z);
  }
};

// x σ(z), with z = 2 √(2/π) (x + 0.044715 x³).
template <class T>
struct GeluTanh {
  static constexpr std::string_view kName = "gelu_tanh";
  static constexpr double kLinear = 1.5957691216057308;
  static constexpr double kCubic = kLinear * 0.044715;
  static constexpr Compute<T> kLow = sizeof(T) == 8 ? -21.6 : -11.05;  // z nears -kDecayLimit
  static constexpr Compute<T> kHigh = 7.49;                            // and kSaturation

  template <Lane V>
  VARLEN_INLINE Logistic<T, V> around(V a) const {
    const V square = a * a;
    if constexpr (sizeof(T) != 4) {
      return logistic<T>(a * polynomial(square, kLinear, kCubic));
    } else {
      // z in two parts. kShort has so few bits that kShort - factor is exact.
      constexpr double kShort = 0x1.98846p0;
      constexpr double kCubicHigh = static_cast<float>(kCubic);
      const V cubic = splat<V>(kCubicHigh);
      const V factor = polynomial(square, kShort, kCubicHigh);
      const V factor_low = exact_fma(square, cubic, splat<V>(kShort) - factor) +
                           fma(exact_fma(a, a, -square), cubic,
                               polynomial(square, kLinear - kShort, kCubic - kCubicHigh));
      const V z = a * factor;
      return logistic<T>(z, fma(a, factor_low, exact_fma(a, factor, -z)));
    }
  }

  template <Lane V>
  VARLEN_INLINE V value(V x) const {
    const V a = between(x, kLow, kHigh);
    return select(x > kHigh, x, around(a).gate(a));
  }
  template <Lane V>
  VARLEN_INLINE V slope(V x) const {
    const V a = between(x, kLow, kHigh);
    return around(a).gate_slope(a * polynomial(a * a, kLinear, 3 * kCubic));
  }
};

// x Φ(x). Both Φ(-a) and the slope at -a are exp(-a² / 2) times a polynomial in a / (a + 2).
template <class T>
struct Gelu {
  static constexpr std::string_view kName = "gelu";
  static constexpr Compute<T> kLimit = sizeof(T) == 8 ? 38.8 : 15.09;  // a² / 2 nears kDecayLimit

  template <Lane V>
  VARLEN_INLINE static V boosted_bell(V a) {
    const V half = a * -0.5F;
    const V exponent = half * a;
    return boosted_exp<T>(exponent, exact_fma(half, a, -exponent));
  }

  template <Lane V>
  VARLEN_INLINE static V tail(V a) {
    return each_lane(a, [](double y) { return 0.5 * std::erfc(y * 0.70710678118654752); });
  }

  template <Lane V>
  VARLEN_INLINE V value(V x) const {
    const V a = magnitude_up_to(x, kLimit);
    if constexpr (kIsDouble<V>) {
      return at_least(x, V{}) - a * tail(a);
    } else {
      const V w = quotient<T>(a, a + 2.0F);
      const V miss = fma(w * w, fitted_gelu_value<T>(w), w) * boosted_bell(a);
      return fma(miss, splat<V>(-kUnboost), at_least(x, V{}));
    }
  }
  template <Lane V>
  VARLEN_INLINE V slope(V x) const {
    const V a = magnitude_up_to(x, kLimit);
    V left;
    if constexpr (kIsDouble<V>) {
      left = tail(a) - a * 0.3989422804014327 * boosted_bell(a) * kUnboost;
    } else {
      const V w = quotient<T>(a, a + 2.0F);
      left = (splat<V>(kGeluRoot) - a) * fitted_gelu_slope<T>(w) * boosted_bell(a) * kUnboost;
    }
    return select(x > 0.0F, 1.0F - left, left);
  }
};

// x tanh(softplus(x)) = x n / (n + 2), with n = eˣ (eˣ + 2).
template <class T>
struct Mish {
  static constexpr std::string_view kName = "mish";
  static constexpr float kLinearFrom = 22;

  template <Lane V>
  VARLEN_INLINE static V clamped(V x) {
    return between(x, -kDecayLimit<V>, kLinearFrom);
  }

  template <Lane V>
  VARLEN_INLINE V value(V x) const {
    const V z = clamped(x);
    const V boosted = boosted_exp<T>(z);
    const V n = fma(boosted, boosted * kUnboost, boosted + boosted);
    return select(x > kLinearFrom, x, quotient<T>(z * n, n + 2 * kBoost));
  }
  template <Lane V>
  VARLEN_INLINE V slope(V x) const {
    const V z = clamped(x);
    const V boosted = boosted_exp<T>(z);
    const V e = boosted * kUnboost;
    const V n = fma(boosted, e, boosted + boosted);
    const V sum = n + 2 * kBoost;
    const V bend = quotient<T>(fma(boosted, e, boosted), sum);
    return quotient<T>(fma(z * (4 * kBoost), bend, n), sum);
  }
};

// `scale` x for x >= 0, else `floor` (eˣ - 1): ELU and SELU. At 0 the slope is the left one.
template <class T>
struct Elu {
  static constexpr std::string_view kName = "elu";
  Compute<T> floor, scale;

  explicit Elu(const Parameters& given) : floor(given[0] * given[1]), scale(given[1]) {}

  template <Lane V>
  VARLEN_INLINE V value(V x) const {
    return select(x >= 0.0F, x * scale, expm1<T>(-magnitude_up_to(x, kExpm1Limit)) * floor);
  }
  template <Lane V>
  VARLEN_INLINE V slope(V x) const {
    const V boosted = boosted_exp<T>(-magnitude_up_to(x, kDecayLimit<V>));
    return select(x > 0.0F, splat<V>(scale), boosted * floor * kUnboost);
  }
};

// log(1 + exp(z)) / beta with z = beta x, and x itself where z > threshold.
template <class T>
struct Softplus {
  static constexpr std::string_view kName = "softplus";
  Compute<T> beta, steepness, steepness_low, inverse, threshold;

  explicit Softplus(const Parameters& given)
      : beta(given[0]),
        steepness(std::abs(beta)),
        steepness_low(std::abs(given[0]) - steepness),
        inverse(1 / given[0]),
        threshold(given[1]) {}

  // kBoost exp(-|z|).
  template <Lane V>
  VARLEN_INLINE V decay(V x) const {
    const V a = abs(x);
    const V z = a * steepness;
    const V low = fma(a, splat<V>(steepness_low), exact_fma(a, splat<V>(steepness), -z));
    return select(z > kDecayLimit<V>, V{}, boosted_exp<T>(-z, -low));
  }

  template <Lane V>
  VARLEN_INLINE V value(V x) const {
    const V z = x * beta;
    const V miss = boosted_log1p<T>(decay(x)) * inverse;
    return select(z > threshold, x, fma(miss, splat<V>(kUnboost), select(z > 0.0F, x, V{})));
  }
  template <Lane V>
  VARLEN_INLINE V slope(V x) const {
    const V z = x * beta;
    return select(z > threshold, splat<V>(1), Logistic<T, V>{decay(x)}.value(z));
  }
};

}  // namespace VARLEN_LANES
}  // namespace varlen::activation
