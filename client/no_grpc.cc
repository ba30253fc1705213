// What a build without gRPC has in place of everything that crosses hosts.
#include "client/backends/device_hosts/grpc_peers.h"
#include "client/backends/distributed/distributed_backend.h"
#include "client/hosts/hosts.h"

namespace gradkv {
namespace {

Error NeedsGrpc(const std::string& what) {
  return {ErrorCode::kUnimplemented, what +
                                         " needs gRPC, and this gradkv was built without it. "
                                         "Build it again without GRADKV_WITH_GRPC=OFF."};
}

}  // namespace

bool SpansHosts(const StoreOptions& options) { return options.spans_hosts.value_or(false); }

std::shared_ptr<Backend> MakeDistributedBackend(const StoreOptions& /*options*/) {
  throw NeedsGrpc(R"(the "distributed" backend)");
}

std::shared_ptr<Backend> MakeDeviceBackendAcrossHosts(const StoreOptions& /*options*/) {
  throw NeedsGrpc(R"("device" on several hosts)");
}

}  // namespace gradkv
