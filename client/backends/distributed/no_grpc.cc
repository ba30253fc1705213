#include "client/backends/distributed/distributed_backend.h"

namespace gradkv {

std::shared_ptr<Backend> MakeDistributedBackend(const StoreOptions& /*options*/) {
  throw Error(ErrorCode::kUnimplemented,
              R"(the "distributed" backend needs gRPC, and this gradkv was built without it. )"
              "Build it again without GRADKV_WITH_GRPC=OFF.");
}

}  // namespace gradkv
