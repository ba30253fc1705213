// The 2-bit kernels on each instruction set that this processor has, against a plain loop.
#include "common/kernels/cpu/two_bit.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

namespace gradkv {
namespace {

constexpr float kThreshold = 0.3F;

struct Sent {
  std::vector<std::byte> codes;
  std::vector<float> values;
};

Sent PlainLoop(const std::vector<float>& gradient, std::vector<float>& residual) {
  Sent sent{std::vector<std::byte>((gradient.size() + 15) / 16 * 4),
            std::vector<float>(gradient.size())};
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    residual[i] += gradient[i];
    std::byte code{0};
    if (residual[i] >= kThreshold) {
      code = std::byte{0b11};
      sent.values[i] = kThreshold;
      residual[i] -= kThreshold;
    } else if (residual[i] <= -kThreshold) {
      code = std::byte{0b10};
      sent.values[i] = -kThreshold;
      residual[i] += kThreshold;
    }
    sent.codes[i / 4] |= code << (6 - (2 * (i % 4)));
  }
  return sent;
}

std::vector<std::uint32_t> Bits(const std::vector<float>& values) {
  std::vector<std::uint32_t> bits;
  bits.reserve(values.size());
  for (const float value : values) {
    bits.push_back(std::isnan(value) ? ~0U : std::bit_cast<std::uint32_t>(value));
  }
  return bits;
}

std::vector<float> DrawGradient(std::size_t size, std::mt19937& random) {
  constexpr float kInf = std::numeric_limits<float>::infinity();
  const float below = std::nextafter(kThreshold, 0.0F);
  const std::array edges = {kThreshold, -kThreshold, below, -below, 0.0F,
                            -0.0F,      1e-42F,      kInf,  -kInf,  std::nanf("")};
  std::vector<float> gradient(size);
  for (float& value : gradient) {
    value = random() % 8 == 0 ? edges[random() % edges.size()]
                              : std::normal_distribution<float>(0, kThreshold)(random);
  }
  return gradient;
}

class TwoBit : public testing::TestWithParam<std::int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(TwoBit, CodesValuesAndResidualsEqualThePlainLoops) {
  for (const std::size_t size : {0, 1, 3, 4, 5, 15, 16, 17, 31, 32, 33, 1000}) {
    std::mt19937 random(size);
    std::vector<float> residual(size);
    std::vector<float> expected_residual(size);
    for (int step = 0; step < 6; ++step) {
      const std::vector<float> gradient = DrawGradient(size, random);
      const Sent expected = PlainLoop(gradient, expected_residual);
      Sent sent{std::vector(TwoBitBytes(size), std::byte{0xff}), std::vector(size, 9.0F)};
      EncodeTwoBit(gradient.data(), residual.data(), size, kThreshold, sent.codes.data());
      DecodeTwoBit(sent.codes.data(), size, kThreshold, sent.values.data());
      ASSERT_EQ(sent.codes, expected.codes) << size;
      ASSERT_EQ(Bits(sent.values), Bits(expected.values)) << size;
      ASSERT_EQ(Bits(residual), Bits(expected_residual)) << size;
    }
  }
}

TEST_P(TwoBit, TheFirstElementHasTheTopBitsAndCodeOneIsZero) {
  const std::array codes = {std::byte{0xe3}, std::byte{0b01'10'01'11}, std::byte{}, std::byte{}};
  std::vector<float> values(8);
  DecodeTwoBit(codes.data(), values.size(), 2, values.data());
  EXPECT_EQ(Bits(values), Bits({2, -2, 0, 2, 0, -2, 0, 2}));
}

INSTANTIATE_TEST_SUITE_P(Targets, TwoBit, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

}  // namespace
}  // namespace gradkv
