#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "gradkv/tensor.h"

namespace gradkv::wire {

// False if a value is NaN or infinite, or would be in `dtype`, or as float32 in a residual. Such a
// chunk travels as it is, so that compression neither hides a divergence nor makes one.
bool StaysFinite(std::span<const float> values, DType dtype);

// The form in which a store's float32 gradients travel.
class Compression {
 public:
  // An empty name means none. Throws kInvalidArgument.
  Compression(std::string_view name, std::optional<double> threshold);

  bool Covers(DType key) const { return key == DType::kFloat32 && (narrow_ || two_bit()); }

  // Under "fp16" and "bf16": the dtype of gradients, and of the values that answer them.
  std::optional<DType> narrow() const { return narrow_; }

  bool two_bit() const { return threshold_ > 0; }
  float threshold() const { return threshold_; }

  // Of a chunk of a key that it covers.
  std::size_t GradientBytes(std::size_t elements) const;

  std::string Describe() const;  // Equal only for those that are the same.

 private:
  std::optional<DType> narrow_;
  float threshold_ = 0;
};

}  // namespace gradkv::wire
