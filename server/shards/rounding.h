// Under "fp16" and "bf16" compression a server keeps float32 weights, and workers get them rounded.
#pragma once

#include <cstdint>
#include <span>

#include "gradkv/tensor.h"

namespace gradkv::server {

// Of what a worker holds that has been sent `weights` as `narrow`.
std::uint64_t HashRounded(std::span<const float> weights, DType narrow);

// Takes in what such a worker has made of them. A modest edit is added, which keeps the updates
// that are still too small to show in the rounded weight. A large one, or a zero, replaces it.
void MergeEdits(std::span<float> weights, DType narrow, std::span<const float> edited);

}  // namespace gradkv::server
