#pragma once

#include <cstddef>
#include <string>

#include "gradkv/tensor.h"

namespace gradkv {

// "float32[512,256]".
std::string Describe(DType dtype, const Shape& shape);

// Both throw for what is past the stated limits.
void CheckNameLength(std::string_view what, std::string_view name);
void CheckShape(DType dtype, const Shape& shape);

// Uninitialised private memory, outside any store.
Tensor NewHostTensor(const Shape& shape, DType dtype);

// True for the dtypes that are summed in fp32 and that optimizers take.
constexpr bool IsTrainable(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr bool IsInteger(DType dtype) { return dtype >= DType::kInt8 && dtype <= DType::kUInt64; }

constexpr bool IsSummable(DType dtype) { return dtype < DType::kBool; }

inline std::byte* Advance(void* data, std::size_t bytes) {
  return static_cast<std::byte*>(data) + bytes;
}

constexpr std::size_t CeilDiv(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit;
}

constexpr std::size_t RoundUp(std::size_t value, std::size_t unit) {
  return CeilDiv(value, unit) * unit;
}

}  // namespace gradkv
