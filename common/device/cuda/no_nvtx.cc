// Stands in for nvtx.cc in a build without NVTX's headers.
#include "common/device/ranges.h"

namespace gradkv {

void PushRange(const char* /*name*/) {}
void PopRange() {}

}  // namespace gradkv
