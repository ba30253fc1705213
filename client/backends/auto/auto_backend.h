#pragma once

#include <memory>

#include "gradkv/backend.h"

namespace gradkv {

// `auto` on one host: `device` where the tensors are on GPUs and the shards fit, else `local`.
std::shared_ptr<Backend> MakeAutoBackend(const StoreOptions& options);

}  // namespace gradkv
