#pragma once

#include <cstddef>
#include <string_view>

#include "common/kernels/pass.h"
#include "common/trace/trace.h"
#include "gradkv/experimental.h"

namespace gradkv {

// Runs elements [begin, end) of the pass, with the best instructions that this processor has.
// Threads may run disjoint ranges of one pass, unless they share a block of narrow state. Under
// kAverageRule it returns their norms.
Norms RunPassOnCpu(const Pass& pass, std::size_t begin, std::size_t end);

// A copy that saves reading its target first.
void CopyPastCache(void* to, const void* from, std::size_t bytes);

// The instruction set in use: "AVX3" (AVX-512), "AVX2", "NEON" or a portable one.
std::string_view CpuTargetName();

inline trace::Kind TraceKindOf(const Pass& pass) {
  if (pass.step.rule == kSumRule || pass.step.rule == kAverageRule) return trace::Kind::kSum;
  return pass.num_gradients > 1 ? trace::Kind::kSumUpdate : trace::Kind::kUpdate;
}

}  // namespace gradkv
