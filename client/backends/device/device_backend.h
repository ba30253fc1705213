#pragma once

#include <memory>

#include "common/engine/footprint.h"
#include "gradkv/backend.h"

namespace gradkv {

// `device`: the GPUs of one host own the shards, evenly, and sum with NCCL.
std::shared_ptr<Backend> MakeDeviceBackend(const StoreOptions& options);

inline KeyCost CostOf(const NewKey& key) {
  return {key.value.size(), key.value.dtype, key.optimizer, key.holds_average, key.keeps_value};
}

}  // namespace gradkv
