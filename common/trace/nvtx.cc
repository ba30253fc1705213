#include <nvtx3/nvToolsExt.h>

#include "common/trace/ranges.h"

namespace gradkv {
namespace {

// A domain has its own stack of ranges, so ours never cross a framework's.
nvtxDomainHandle_t Domain() {
  static auto* const domain = nvtxDomainCreateA("gradkv");
  return domain;
}

}  // namespace

void PushRange(const char* name) {
  nvtxEventAttributes_t attributes = {};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  nvtxDomainRangePushEx(Domain(), &attributes);
}

void PopRange() { nvtxDomainRangePop(Domain()); }

}  // namespace gradkv
