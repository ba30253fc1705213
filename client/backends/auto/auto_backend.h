#pragma once

#include <memory>

#include "gradkv/backend.h"

namespace gradkv {

// `auto` on one host: `device` where the tensors are on GPUs and the shards fit, else `local`.
std::shared_ptr<Backend> MakeAutoBackend(const StoreOptions& options);

// `local`, which offloads if its first keys are a framework's weights on a GPU for each worker.
std::shared_ptr<Backend> MakeLocalOrOffloadBackend(const StoreOptions& options);

}  // namespace gradkv
