#pragma once

#include <cstddef>
#include <memory>

#include "gradkv/backend.h"

namespace gradkv {

// `device`: the GPUs of one host own the shards, evenly, and sum with NCCL.
std::shared_ptr<Backend> MakeDeviceBackend(const StoreOptions& options);

// The most that one of a GPU's two bucket blocks takes, where the store may hold `room` bytes.
std::size_t MostBlockBytes(std::size_t room);

}  // namespace gradkv
