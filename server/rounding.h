// Under "fp16" and "bf16" compression a server keeps float32 weights, and workers get them rounded.
#pragma once

#include <cstdint>
#include <span>

#include "gradkv/tensor.h"

namespace gradkv::server {

// Of what a worker holds that has been sent `weights` as `narrow`.
std::uint64_t HashRounded(std::span<const float> weights, DType narrow);

// Takes in what such a worker has made of them. An edit that is too small to change the rounded
// weight is added, since it would otherwise cost more than it brings; any other replaces it.
void MergeEdits(std::span<float> weights, DType narrow, std::span<const float> edited);

}  // namespace gradkv::server
