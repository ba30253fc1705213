#pragma once

#include <deque>
#include <memory>
#include <unordered_map>
#include <vector>

#include "client/backends/cpu_round/local_key.h"
#include "client/backends/distributed/remote_key.h"
#include "client/runtime/grpc/grpc_coordinator.h"
#include "client/runtime/row_stager.h"
#include "client/runtime/session.h"

namespace gradkv {

// Rows under `distributed`. Each worker sends its own, with no sum on its host, and only to the
// servers that keep them. A server that gets none is told so, since it counts the round too.
class RemoteRows final : public Exchange {
 public:
  RemoteRows(GrpcCoordinator& coordinator, Session& session, const std::deque<LocalKey>& keys,
             const std::deque<RemoteKey>& remote_keys)
      : coordinator_(coordinator), session_(session), keys_(keys), remote_keys_(remote_keys) {}

  Outcome Progress() override;
  Stall Explain(KeyId key, std::uint64_t round) override;
  void Halt() noexcept override {}

  // On the caller's thread. It asks for all keys before it waits for the first.
  void Read(std::span<const RowRead> reads);

 private:
  struct Push {
    const Operation* operation;
    std::vector<std::shared_ptr<const GrpcCoordinator::Ticket>> tickets;  // Those still unanswered.
  };

  Push Send(const Operation& operation);

  GrpcCoordinator& coordinator_;
  Session& session_;
  const std::deque<LocalKey>& keys_;
  const std::deque<RemoteKey>& remote_keys_;
  std::unordered_map<KeyId, Push> pushes_;
};

}  // namespace gradkv
