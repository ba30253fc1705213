#pragma once

#include <memory>

#include "gradkv/backend.h"

namespace gradkv {

// `distributed`: gradkv-server processes own the shards, and gradients travel to them by gRPC.
std::shared_ptr<Backend> MakeDistributedBackend(const StoreOptions& options);

}  // namespace gradkv
