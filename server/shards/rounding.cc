#include "server/shards/rounding.h"

#include <cmath>
#include <vector>

#include "common/core/hash.h"
#include "common/kernels/cpu/convert.h"

namespace gradkv::server {
namespace {

// The largest edit, as a share of the weight, that adjusts it and does not set a new one.
constexpr float kModest = 0.25F;

void RoundTo(std::span<const float> exact, DType narrow, std::vector<float>& rounded) {
  thread_local std::vector<std::uint16_t> halves;
  halves.resize(exact.size());
  rounded.resize(exact.size());
  Convert(exact.data(), DType::kFloat32, halves.data(), narrow, exact.size());
  Convert(halves.data(), narrow, rounded.data(), DType::kFloat32, exact.size());
}

}  // namespace

std::uint64_t HashRounded(std::span<const float> weights, DType narrow) {
  thread_local std::vector<float> rounded;
  RoundTo(weights, narrow, rounded);
  return HashBytes(rounded.data(), weights.size_bytes());
}

void MergeEdits(std::span<float> weights, DType narrow, std::span<const float> edited) {
  std::vector<float> sent;
  std::vector<float> rounded;
  RoundTo(weights, narrow, sent);
  RoundTo(edited, narrow, rounded);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (edited[i] == sent[i] || edited[i] == weights[i]) continue;
    const float change = edited[i] - sent[i];
    const bool modest = rounded[i] == sent[i] || std::abs(change) <= kModest * std::abs(sent[i]);
    weights[i] = modest ? weights[i] + change : edited[i];
  }
}

}  // namespace gradkv::server
