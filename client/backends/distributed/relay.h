#pragma once

#include <cstddef>
#include <deque>
#include <unordered_map>
#include <vector>

#include "client/backends/cpu_round/owner.h"
#include "client/backends/distributed/remote_key.h"
#include "client/runtime/grpc/grpc_coordinator.h"

namespace gradkv {

// An owner that keeps nothing: it sums its host's gradients, sends the sum, and copies the
// servers' results to the outs as they come. A lone gradient is sent from where it lies.
class Relay final : public Owner {
 public:
  Relay(GrpcCoordinator& coordinator, std::deque<RemoteKey>& keys,
        const wire::Compression& compression)
      : coordinator_(coordinator), keys_(keys), compression_(compression) {}

  // They allocate what Apply needs: for more than one gradient, and for any.
  void ReserveSum(RemoteKey& key, const LocalKey& local, Pool& pool) const;
  void ReserveCompressor(RemoteKey& key, const LocalKey& local, Pool& pool) const;

  bool Apply(const Work& work, CpuBatch& batch) override;
  bool Pull(const Operation& operation, const LocalKey& key, CpuBatch& batch) override;
  bool BeforeBatch(CpuBatch& batch) override;
  std::vector<KeyId> AfterBatch() override;
  std::string Blame(KeyId key, std::uint64_t round) const override;

 private:
  // An operation whose chunks, from `first` on, are with the servers.
  struct OpenCall {
    const Operation* operation;
    const LocalKey* local;
    std::size_t first;
    std::vector<bool> answered;
    std::size_t unanswered;
    std::vector<void*> outs;  // At the first chunk, like the gradient.

    v1::Part::Kind kind = v1::Part::KIND_PULL;
    const void* gradient = nullptr;
    double carry = 0;
    Compressor* compressor = nullptr;  // For a push of a key that has one.
  };

  bool SumsWide(DType dtype) const;
  OpenCall& Begin(const Operation& operation, const LocalKey& local, std::size_t first,
                  std::size_t end);
  void Pack(const OpenCall& call, const RemoteKey& key, std::size_t begin, std::size_t size,
            OutgoingPart& part) const;
  void Launch(KeyId id, const OpenCall& call);
  void Land(int server, const v1::Result& result, wire::Payload& payload, CpuBatch& batch);
  wire::Bytes PlaceFor(const OpenCall& call, const RemoteKey& key,
                       const RemoteKey::Chunk& chunk) const;
  wire::Bytes Weights(const OpenCall& call, const RemoteKey& key,
                      const RemoteKey::Chunk& chunk) const;

  GrpcCoordinator& coordinator_;
  std::deque<RemoteKey>& keys_;
  const wire::Compression compression_;
  std::unordered_map<KeyId, OpenCall> calls_;

  // What waits for the batch to run.
  std::vector<KeyId> unsent_;
  std::vector<KeyId> answered_;
  std::vector<wire::Payload> held_;
};

}  // namespace gradkv
