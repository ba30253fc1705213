#pragma once

#include <map>
#include <vector>

#include "client/backends/device/peers.h"
#include "client/runtime/grpc/grpc_coordinator.h"

namespace gradkv {

// Rounds of rows among several hosts, as RowExchange runs them on one. Each worker posts every
// other the rows that it owns, applies what it gets, and says so to all.
class GrpcRows {
 public:
  GrpcRows(GrpcCoordinator& coordinator, const Peers::Parts& parts)
      : coordinator_(coordinator), parts_(parts) {}

  void Receive(const Mail::Letter& letter);
  bool Progress();  // False if there was nothing to do.
  Stall Explain(KeyId key, std::uint64_t round);

 private:
  // No rank can push again before all have applied, so each has one block here at most.
  struct Arrived {
    std::map<int, Tensor> blocks;  // By rank.
    std::map<int, std::uint64_t> applied_round;
  };

  void Send(const Operation& operation);
  void Apply(KeyId key, std::uint64_t round);
  std::vector<int> Awaited(KeyId key, std::uint64_t round);

  GrpcCoordinator& coordinator_;
  const Peers::Parts parts_;
  std::vector<const Operation*> open_;
  std::map<KeyId, Arrived> arrived_;
};

}  // namespace gradkv
