#pragma once

#include <memory>

#include "gradkv/backend.h"

namespace gradkv {

// `auto`: `device` where the tensors are on GPUs and the shards fit. Otherwise `local` on one host,
// and `distributed` on several.
std::shared_ptr<Backend> MakeAutoBackend(const StoreOptions& options);

// `device`, on as many hosts as the job has.
std::shared_ptr<Backend> MakeDeviceBackendAnywhere(const StoreOptions& options);

// `local`, which offloads if its first keys are a framework's weights on a GPU for each worker.
std::shared_ptr<Backend> MakeLocalOrOffloadBackend(const StoreOptions& options);

}  // namespace gradkv
