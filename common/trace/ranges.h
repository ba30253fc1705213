// NVTX ranges, which Nsight Systems lines up with the kernels and copies that are issued inside
// them. They need no driver, and do nothing unless a profiler has injected itself.
#pragma once

namespace gradkv {

void PushRange(const char* name);
void PopRange();

}  // namespace gradkv
