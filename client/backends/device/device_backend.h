#pragma once

#include <memory>

#include "gradkv/backend.h"

namespace gradkv {

// `device`: the GPUs of one host own the shards, evenly, and sum with NCCL.
std::shared_ptr<Backend> MakeDeviceBackend(const StoreOptions& options);

}  // namespace gradkv
