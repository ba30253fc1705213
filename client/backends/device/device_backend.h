#pragma once

#include <memory>
#include <string>

#include "common/engine/footprint.h"
#include "gradkv/backend.h"

namespace gradkv {

struct ControlPlane;

// `device`: the GPUs own the shards, evenly, and sum with NCCL. The first is for one host.
std::shared_ptr<Backend> MakeDeviceBackend(const StoreOptions& options);
std::shared_ptr<Backend> MakeDeviceBackendOver(ControlPlane control, const StoreOptions& options);

// The same rounds with the shards on the host, for `local` when each worker has a GPU of its own.
// Unless `options` name that GPU, tensors on others may still be read and broadcast.
std::shared_ptr<Backend> MakeOffloadBackend(const StoreOptions& options, const std::string& gpu);

inline KeyCost CostOf(const NewKey& key) {
  return {key.value.size(), key.value.dtype, key.optimizer, key.holds_average, key.keeps_value};
}

}  // namespace gradkv
