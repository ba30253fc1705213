#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "client/backends/distributed/remote_key.h"
#include "client/runtime/gpu_set.h"
#include "client/runtime/grpc/grpc_coordinator.h"
#include "client/runtime/session.h"

namespace gradkv {

// One call's requests to the servers that keep its keys: to make, change or measure them.
class KeyAdmin {
 public:
  using Slices = std::function<std::vector<Slice>(KeyId)>;

  KeyAdmin(GrpcCoordinator& coordinator, Session& session, std::string_view call)
      : coordinator_(coordinator), session_(session), call_(call) {}

  // Both reserve, and need Conclude. If a server has no room, they undo it on all and throw.
  void AddKeys(KeyId first, std::span<const NewKey> keys, std::span<const RemoteKey> placed);
  void ResetRule(std::span<const KeyId> keys, const Optimizer& optimizer, const Slices& slices);
  void Conclude(bool commit);

  void ExtendRule(std::span<const KeyId> keys, const Optimizer& optimizer, const Slices& slices);

  // Ranks share the servers out, so that each is counted once.
  std::vector<Norms> AverageNorms(std::span<const KeyId> keys, const Slices& slices);

  std::vector<KeyProgress> Progress(std::span<const KeyId> keys, const Slices& slices);

  // Sends the first values, a bounded number of copies at a time.
  void Fill(KeyId first, std::span<const NewKey> keys, std::span<const RemoteKey> placed,
            GpuSet& gpus);

 private:
  void AskForRule(std::span<const KeyId> keys, const Optimizer& optimizer, const Slices& slices,
                  v1::SetRule* (v1::Request::*kind)());

  // Asks each wanted server about the keys that it has, and adds up the answers by key.
  template <typename Question, typename Answer>
  std::vector<Answer> AskAbout(std::span<const KeyId> keys, const Slices& slices,
                               const std::function<bool(int server)>& wanted,
                               Question* (v1::Request::*question)(),
                               std::vector<Answer> GrpcCoordinator::Ticket::* answers);

  // Waits until no more than `open` requests are unanswered. Returns the first refusal.
  std::optional<Error> Await(std::size_t open = 0);
  void AwaitReservations();

  GrpcCoordinator& coordinator_;
  Session& session_;
  std::string_view call_;
  std::deque<std::shared_ptr<const GrpcCoordinator::Ticket>> tickets_;
};

}  // namespace gradkv
