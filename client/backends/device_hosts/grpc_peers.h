#pragma once

#include <memory>

#include "gradkv/backend.h"

namespace gradkv {

// `device` on several hosts. NCCL carries the tensors, and a server on each host all else.
std::shared_ptr<Backend> MakeDeviceBackendAcrossHosts(const StoreOptions& options);

}  // namespace gradkv
