#pragma once

#include <memory>
#include <string_view>

#include "gradkv/backend.h"

namespace gradkv {

// `local`: the workers of one host own the shards, and sum on the CPU over shared memory. It joins
// only workers that give the same `type`.
std::shared_ptr<Backend> MakeLocalBackend(std::string_view type, const StoreOptions& options);

}  // namespace gradkv
