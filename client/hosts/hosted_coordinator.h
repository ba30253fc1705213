#pragma once

#include <memory>
#include <vector>

#include "client/runtime/grpc/grpc_coordinator.h"
#include "common/core/file_descriptor.h"
#include "server/server.h"

namespace gradkv {

// A store whose hosts run servers. This host's reads the gradients of the workers that sum here
// where they lie, and writes their results in place.
class HostedCoordinator final : public GrpcCoordinator {
 public:
  // Collective. `own` is the server inside this worker, if it has one.
  HostedCoordinator(const StoreOptions& options, std::vector<Endpoint> endpoints,
                    const server::Server* own);
  ~HostedCoordinator() override { Recall(); }

  std::uint64_t Lend(int server, wire::Bytes bytes) const override;
  void Halt() noexcept override;
  void Leave() override;

 private:
  void SetResolver(bool with_own_memory);
  void Recall();

  const std::shared_ptr<SharedHeap> heap_;
  int near_server_ = -1;  // The one inside a worker that shares memory with this one.
  bool hosts_it_ = false;
  std::weak_ptr<server::Attempt> attempt_;
  FileDescriptor note_;
};

}  // namespace gradkv
