#pragma once

#include <cstddef>
#include <string_view>

#include "common/kernels/pass.h"

namespace gradkv {

// Runs elements [begin, end) of the pass, with the best instructions that this processor has.
// Threads may run disjoint ranges of one pass.
void RunPassOnCpu(const Pass& pass, std::size_t begin, std::size_t end);

// The instruction set in use: "AVX3" (AVX-512), "AVX2", "NEON" or a portable one.
std::string_view CpuTargetName();

}  // namespace gradkv
