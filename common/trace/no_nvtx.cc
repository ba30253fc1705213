// Replaces nvtx.cc in a build without NVTX's headers.
#include "common/trace/ranges.h"

namespace gradkv {

void PushRange(const char* /*name*/) {}
void PopRange() {}

}  // namespace gradkv
