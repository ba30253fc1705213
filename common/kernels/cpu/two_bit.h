// MXNet's 2-bit gradients. An element's code is binary 11 for +threshold, 10 for -threshold, and
// otherwise stands for zero. The first element has the top bits of the first byte.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/core/tensor.h"

namespace gradkv {

inline constexpr std::size_t kCodesPerWord = 16;

// Whole 32-bit words, padded with zeros.
constexpr std::size_t TwoBitBytes(std::size_t elements) {
  return CeilDiv(elements, kCodesPerWord) * sizeof(std::uint32_t);
}

// Adds the gradient to the residual, and takes one threshold from each element that has reached it.
// The threshold must be above zero.
void EncodeTwoBit(const float* gradient, float* residual, std::size_t size, float threshold,
                  std::byte* codes);

void DecodeTwoBit(const std::byte* codes, std::size_t size, float threshold, float* gradient);

}  // namespace gradkv
