#pragma once

#include <memory>

#include "gradkv/backend.h"

namespace gradkv {

// `local`: the workers of one host own the shards, and sum on the CPU over shared memory.
std::shared_ptr<Backend> MakeLocalBackend(const StoreOptions& options);

}  // namespace gradkv
