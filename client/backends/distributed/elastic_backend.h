#pragma once

#include <memory>

#include "client/runtime/grpc/grpc_coordinator.h"
#include "gradkv/backend.h"

namespace gradkv {

// Throws for those that do not go with `min_workers`.
void CheckElasticOptions(const StoreOptions& options);

// Turns each of the store's pushes into two of `inner`'s, with a gather between them, as v1::Commit
// describes. `coordinator` is `inner`'s.
std::shared_ptr<Backend> MakeElasticBackend(std::shared_ptr<Backend> inner,
                                            GrpcCoordinator& coordinator);

}  // namespace gradkv
