#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "client/backends/host/session.h"
#include "client/backends/local/local_key.h"
#include "common/kernels/cpu/batch.h"

namespace gradkv {

// Runs rounds over shared memory. A push takes up to three steps:
//
//   post     Say where the gradients and outs are. Of a gradient in private memory, first copy
//            the other owners' slices to shared memory.
//   apply    An owner, once all have posted: one pass over its slice, from every worker's
//            gradients to its value, to every out in shared memory, and to its own private outs.
//   collect  Once all owners have applied: copy their slices to this worker's private outs.
//
// With tensors from Store::Empty nothing is copied, and the pass is all the work there is.
class LocalExchange final : public Exchange {
 public:
  LocalExchange(Group& group, CallQueue& queue, std::deque<LocalKey>& keys);

  bool Progress() override;
  Stall Explain(KeyId key, std::uint64_t round) override;

 private:
  enum class Step : std::uint8_t { kPost, kApply, kCollect, kDone };

  struct Open {
    Operation* operation;
    Step next;
  };

  void Admit();

  // Adds the step's work to the batch if it can be done. Once the batch has run, Announce tells
  // the others, and returns true if they have been waiting for just that.
  bool Prepare(const Open& open);
  bool Announce(Open& open);

  void PreparePost(const Operation& operation, const LocalKey& key);
  void PrepareApply(const Operation& operation, LocalKey& key);
  void PrepareCollect(const Operation& operation, const LocalKey& key);
  void AddPeerTensors(int rank, const LocalKey& key);

  Group& group_;
  SharedHeap& heap_;
  CallQueue& queue_;
  std::deque<LocalKey>& keys_;
  CpuBatch batch_;
  std::vector<Open> open_;  // In the order of service.

  // Scratch, kept so that a step allocates nothing.
  std::vector<Open*> prepared_;
  std::vector<const void*> gradients_;
  std::vector<void*> outs_;
};

}  // namespace gradkv
