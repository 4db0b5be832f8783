#include "base/math.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "base/lanes_memory.h"

namespace varlen {
namespace {

template <class S>
double ulp_error(S got, long double wanted) {
  using Limits = std::numeric_limits<S>;
  if (std::isnan(wanted)) return std::isnan(got) ? 0 : kInfinity<double>;
  if (got == static_cast<S>(wanted) && (std::isinf(got) || wanted == 0)) return 0;
  if (std::isnan(got)) return kInfinity<double>;
  const int exponent = std::max(std::ilogb(wanted), Limits::min_exponent - 1);
  return static_cast<double>(std::ldexp(std::abs(got - wanted), Limits::digits - 1 - exponent));
}

template <class S>
class Math : public testing::Test {
 protected:
  // Bit patterns spread over all exponents, a sweep of exp's range, and the special values.
  template <class Check>
  static void for_each_input(Check check) {
    constexpr int kCount = 50'000;
    for (uint64_t i = 0; i < kCount; ++i) {
      const uint64_t bits = i * 0x9E3779B97F4A7C15U >> (64 - 8 * sizeof(S));
      check(reinterpret<S>(static_cast<Bits<S>>(bits)));
      check(static_cast<S>((2.0 * static_cast<double>(i) / kCount - 1) *
                           (sizeof(S) == 4 ? 110 : 760)));
    }
    for (const S x : {S{0}, -S{0}, S{1}, kInfinity<S>, -kInfinity<S>}) check(x);
  }
};

using Scalars = testing::Types<float, double>;
TYPED_TEST_SUITE(Math, Scalars);

TYPED_TEST(Math, ExpIsWithinItsStatedError) {
  this->for_each_input([](TypeParam x) {
    const TypeParam got = varlen::exp(splat<Lanes<TypeParam>>(x))[1];
    ASSERT_LE(ulp_error(got, std::exp(static_cast<long double>(x))), 1.5) << x;
  });
}

TYPED_TEST(Math, LogIsWithinItsStatedError) {
  this->for_each_input([](TypeParam x) {
    const TypeParam got = varlen::log(splat<Lanes<TypeParam>>(x))[1];
    ASSERT_LE(ulp_error(got, std::log(static_cast<long double>(x))), 1.5) << x;
  });
}

template <class T>
void check_rounding(uint16_t infinity) {
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(T{bits});
    const float middle = low + (widen(T{static_cast<uint16_t>(bits + 1)}) - low) / 2;
    ASSERT_EQ(narrow<T>(-low).bits, bits | 0x8000);
    ASSERT_EQ(narrow<T>(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(narrow<T>(middle).bits, bits + bits % 2);
    ASSERT_EQ(narrow<T>(std::nextafter(middle, kInfinity<float>)).bits, bits + 1);
  }
  EXPECT_EQ(narrow<T>(std::numeric_limits<float>::max()).bits, infinity);
  EXPECT_TRUE(std::isnan(widen(narrow<T>(reinterpret<float>(0x7F800001U)))));
}

TEST(Narrow, RoundsToTheNearestEvenHalf) { check_rounding<Half>(0x7C00); }
TEST(Narrow, RoundsToTheNearestEvenBFloat16) { check_rounding<BFloat16>(0x7F80); }

}  // namespace
}  // namespace varlen
