// Exact fp16 conversions for processors that have no instruction for them. Highway's own
// fallback truncates, and turns inf and NaN into finite numbers.
#pragma once

#include <bit>
#include <cstdint>

namespace gradkv {

inline float HalfToFloat(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16U;
  const std::uint32_t magnitude = half & 0x7fffU;
  std::uint32_t bits = (magnitude << 13U) + (112U << 23U);  // Moves the exponent's bias to 127.
  if (magnitude >= 0x7c00U) bits |= 0x7f800000U;
  if (magnitude < 0x0400U) {
    bits = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
  return std::bit_cast<float>(sign | bits);
}

// Rounds to nearest, ties to even.
inline std::uint16_t FloatToHalf(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  std::uint32_t half = 0;
  if (magnitude > 0x7f800000U) {
    half = 0x7e00U;
  } else if (magnitude >= 0x47800000U) {
    half = 0x7c00U;
  } else if (magnitude < 0x38800000U) {
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  } else {
    half = (magnitude - (112U << 23U) + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
  }
  return static_cast<std::uint16_t>(((bits >> 16U) & 0x8000U) | half);
}

}  // namespace gradkv
