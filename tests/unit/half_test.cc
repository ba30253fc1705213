#include "common/kernels/half.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>

namespace gradkv {
namespace {

constexpr std::uint16_t kSign = 0x8000;
constexpr std::uint16_t kInfinity = 0x7c00;
constexpr float kInf = std::numeric_limits<float>::infinity();

// IEEE 754's definition, for no sign. kInfinity gives 2^16, where rounding treats it as lying.
float Magnitude(int half) {
  const int exponent = half >> 10;
  const auto fraction = static_cast<float>(half & 1023);
  return exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
}

TEST(Half, EveryFiniteValueConvertsExactlyBothWays) {
  for (std::uint16_t half = 0; half < kInfinity; ++half) {
    const float value = Magnitude(half);
    ASSERT_EQ(std::bit_cast<std::uint32_t>(HalfToFloat(half)), std::bit_cast<std::uint32_t>(value));
    ASSERT_EQ(std::bit_cast<std::uint32_t>(HalfToFloat(half | kSign)),
              std::bit_cast<std::uint32_t>(-value));
    ASSERT_EQ(FloatToHalf(value), half);
    ASSERT_EQ(FloatToHalf(-value), half | kSign);
  }
}

TEST(Half, EveryTieGoesToEvenAndItsNeighboursToNearest) {
  for (int below = 0; below < kInfinity; ++below) {
    const float tie = (Magnitude(below) + Magnitude(below + 1)) / 2;
    ASSERT_EQ(FloatToHalf(tie), below + (below % 2)) << tie;
    ASSERT_EQ(FloatToHalf(-tie), kSign + below + (below % 2)) << tie;
    ASSERT_EQ(FloatToHalf(std::nextafter(tie, 0.0F)), below) << tie;
    ASSERT_EQ(FloatToHalf(std::nextafter(tie, kInf)), below + 1) << tie;
  }
}

TEST(Half, ValuesOutOfRangeBecomeInfinityOrZero) {
  EXPECT_EQ(HalfToFloat(kInfinity), kInf);
  EXPECT_EQ(HalfToFloat(kSign | kInfinity), -kInf);
  for (const float huge : {65536.0F, 1e6F, std::numeric_limits<float>::max(), kInf}) {
    EXPECT_EQ(FloatToHalf(huge), kInfinity);
    EXPECT_EQ(FloatToHalf(-huge), kSign | kInfinity);
  }
  EXPECT_EQ(FloatToHalf(std::numeric_limits<float>::denorm_min()), 0);
  EXPECT_EQ(FloatToHalf(-1e-20F), kSign);
}

TEST(Half, EveryNanStaysANan) {
  for (std::uint16_t half = kInfinity + 1; half < kSign; ++half) {
    ASSERT_TRUE(std::isnan(HalfToFloat(half)) && std::isnan(HalfToFloat(half | kSign))) << half;
  }
  int lost = 0;
  for (std::uint32_t payload = 1; payload < (1U << 23U); ++payload) {
    for (const std::uint32_t top : {0x7f800000U, 0xff800000U}) {
      if ((FloatToHalf(std::bit_cast<float>(top | payload)) & 0x7fff) <= kInfinity) ++lost;
    }
  }
  EXPECT_EQ(lost, 0);
}

}  // namespace
}  // namespace gradkv
