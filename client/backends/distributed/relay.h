#pragma once

#include <cstddef>
#include <deque>
#include <unordered_map>
#include <vector>

#include "client/backends/cpu_round/owner.h"
#include "client/backends/distributed/cluster.h"
#include "client/backends/distributed/remote_key.h"

namespace gradkv {

// An owner that keeps nothing: it sums its host's gradients, sends the sum, and copies the
// servers' results to the outs as they come. A lone gradient is sent from where it lies.
class Relay final : public Owner {
 public:
  Relay(Cluster& cluster, std::deque<RemoteKey>& keys, const wire::Compression& compression)
      : cluster_(cluster), keys_(keys), compression_(compression) {}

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
  struct Flight {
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
  Flight& Board(const Operation& operation, const LocalKey& local, std::size_t first,
                std::size_t end);
  void Pack(const Flight& flight, const RemoteKey& key, std::size_t begin, std::size_t size,
            Parcel& parcel) const;
  void Launch(KeyId id, const Flight& flight);
  void Land(int server, const v1::Result& result, wire::Payload& payload, CpuBatch& batch);
  wire::Bytes Weights(const Flight& flight, const RemoteKey& key,
                      const RemoteKey::Chunk& chunk) const;

  Cluster& cluster_;
  std::deque<RemoteKey>& keys_;
  const wire::Compression compression_;
  std::unordered_map<KeyId, Flight> flights_;

  // What waits for the batch to run.
  std::vector<KeyId> boarding_;
  std::vector<KeyId> landed_;
  std::vector<wire::Payload> held_;
};

}  // namespace gradkv
