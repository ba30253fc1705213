// Optimizer state in fewer than 32 bits: its layout, and its rounding for one number at a time.
//
// An array is padded to whole *blocks*. In bf16 that is all. In 8 bits a number is first rounded to
// a *level*: the exponent and three bits of the fraction of its magnitude. A block's *scale* is a
// level, chosen so that its largest number gets the highest code, and each code counts up from it.
// The codes are followed by the scales, of 16 bits each.
//
// The momentum spends a bit on its sign, and what is below 2^-16 of the block's largest becomes 0.
// The other slots are divided by, so what is below 2^-32 of theirs is raised to that, zero too.
// Levels do not depend on the scale, so storing a number again changes nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/optim/step.h"

#ifdef __CUDACC__
#define GRADKV_ANYWHERE __host__ __device__ constexpr
#else
#define GRADKV_ANYWHERE constexpr
#endif

namespace gradkv::narrow {

inline constexpr std::size_t kBlock = 64;
inline constexpr unsigned kLevelShift = 20;
inline constexpr std::uint32_t kSign = 0x80000000U;
inline constexpr std::uint32_t kQuietNan = 0x7fc00000U;  // Noise cannot carry out of it.

GRADKV_ANYWHERE std::size_t Padded(std::size_t size) {
  return (size + kBlock - 1) / kBlock * kBlock;
}

GRADKV_ANYWHERE std::size_t ArrayBytes(StateDType dtype, std::size_t size) {
  if (dtype == StateDType::kFloat32) return size * sizeof(float);
  if (dtype == StateDType::kBFloat16) return Padded(size) * 2;
  return Padded(size) + (((Padded(size) / kBlock) + 1) / 2 * 4);
}

// What is added below the bits that are kept. For one element it is uniform, and independent from
// step to step. Under kSumRule, which loads state, it is a half.
class Noise {
 public:
  GRADKV_ANYWHERE explicit Noise(const Step& step) {
    if (step.rule == kSumRule) return;
    std::uint32_t bits = step.number * kGoldenRatio;
    bits = (bits ^ (bits >> 16U)) * 0x85ebca6bU;  // MurmurHash3's finalizer.
    bits = (bits ^ (bits >> 13U)) * 0xc2b2ae35U;
    first_ = bits ^ (bits >> 16U);
    stride_ = kGoldenRatio;
  }

  GRADKV_ANYWHERE std::uint32_t At(std::size_t in_key) const {
    return first_ + (static_cast<std::uint32_t>(in_key) * stride_);
  }
  GRADKV_ANYWHERE std::uint32_t stride() const { return stride_; }

 private:
  static constexpr std::uint32_t kGoldenRatio = 0x9e3779b9U;

  std::uint32_t first_ = kSign;
  std::uint32_t stride_ = 0;
};

// These take and give a float's bits. `shift` of them are dropped, and the sign too.
GRADKV_ANYWHERE std::uint32_t Round(std::uint32_t bits, std::uint32_t noise, unsigned shift) {
  const std::uint32_t magnitude = bits & ~kSign;
  return ((magnitude < kQuietNan ? magnitude : kQuietNan) + (noise >> (32 - shift))) >> shift;
}

GRADKV_ANYWHERE std::uint32_t ToBFloat16(std::uint32_t bits, std::uint32_t noise) {
  return Round(bits, noise, 16) | ((bits & kSign) >> 16U);
}

GRADKV_ANYWHERE bool IsSigned(int slot) { return slot == slot::kMomentum; }

GRADKV_ANYWHERE std::uint32_t ScaleFor(std::uint32_t highest_level, int slot) {
  const std::uint32_t highest_code = IsSigned(slot) ? 127 : 255;
  return highest_level > highest_code ? highest_level - highest_code : 0;
}

GRADKV_ANYWHERE std::uint32_t ToCode(std::uint32_t bits, std::uint32_t level, std::uint32_t scale,
                                     int slot) {
  return (level > scale ? level - scale : 0) | (IsSigned(slot) ? (bits & kSign) >> 24U : 0);
}

GRADKV_ANYWHERE std::uint32_t FromCode(std::uint32_t code, std::uint32_t scale, int slot) {
  if (!IsSigned(slot)) return (code + scale) << kLevelShift;
  const std::uint32_t sign = code & 0x80U;
  return (code == sign ? 0 : (code - sign + scale) << kLevelShift) | (sign << 24U);
}

}  // namespace gradkv::narrow
