#pragma once

#include <memory>

#include "gradkv/backend.h"

namespace gradkv {

// `distributed`: servers own the shards, inside the workers or apart, and gradients travel by gRPC.
std::shared_ptr<Backend> MakeDistributedBackend(const StoreOptions& options);

}  // namespace gradkv
