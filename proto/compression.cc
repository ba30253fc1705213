#include "proto/compression.h"

#include <bit>
#include <cstdint>
#include <limits>

#include "common/core/error.h"
#include "common/kernels/cpu/two_bit.h"

namespace gradkv::wire {
namespace {

constexpr double kDefaultThreshold = 0.5;  // MXNet's.

float CheckThreshold(double threshold) {
  using Limits = std::numeric_limits<float>;
  if (threshold >= Limits::min() && threshold <= Limits::max()) {
    return static_cast<float>(threshold);
  }
  throw MakeError(ErrorCode::kInvalidArgument,
                  "compression's threshold is {}, but must be above 0 and within float32's range.",
                  threshold);
}

}  // namespace

bool StaysFinite(std::span<const float> values, DType dtype) {
  // The bits of the largest float32 that rounds to a finite number. Magnitudes order as integers.
  std::int32_t largest = 0x6f800000;  // 2^96, of which a residual can add up billions.
  if (dtype == DType::kFloat16) largest = 0x477fefff;
  if (dtype == DType::kBFloat16) largest = 0x7f7f7fff;
  std::int32_t margins = 0;
  for (const float value : values) {
    margins |= largest - (std::bit_cast<std::int32_t>(value) & 0x7fffffff);
  }
  return margins >= 0;
}

Compression::Compression(std::string_view name, std::optional<double> threshold) {
  if (name == "2bit") {
    threshold_ = CheckThreshold(threshold.value_or(kDefaultThreshold));
  } else if (name == "fp16" || name == "bf16") {
    narrow_ = name == "fp16" ? DType::kFloat16 : DType::kBFloat16;
  } else if (!name.empty()) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    R"(compression is {}. Use "fp16", "bf16" or "2bit".)", Quote(name));
  }
  if (threshold && !two_bit()) {
    throw Error(ErrorCode::kInvalidArgument,
                R"(only "2bit" compression takes a threshold. Leave it out.)");
  }
}

std::size_t Compression::GradientBytes(std::size_t elements) const {
  return two_bit() ? TwoBitBytes(elements) : elements * sizeof(std::uint16_t);
}

std::string Compression::Describe() const {
  if (two_bit()) return fmt::format("2bit compression with threshold {}", threshold_);
  if (!narrow_) return "no compression";
  return narrow_ == DType::kFloat16 ? "fp16 compression" : "bf16 compression";
}

}  // namespace gradkv::wire
