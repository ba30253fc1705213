#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "client/backends/cpu_round/owner.h"
#include "client/backends/cpu_round/stager.h"
#include "client/runtime/exchange.h"
#include "client/runtime/shm/wait_list.h"
#include "common/kernels/cpu/batch.h"

namespace gradkv {

// Runs rounds over shared memory. A push takes up to three steps:
//
//   publish  Say where the gradients and outs are. Of a gradient in private memory, first copy
//            the other owners' slices to shared memory.
//   apply    An owner, once all have published: from every worker's gradients for its slice to its
//            value, to every out in shared memory, and to its own private outs. See Owner.
//   collect  Once all owners have applied: copy their slices to this worker's private outs.
//
// With tensors from Store::Empty and InitShared nothing is copied, and the pass is all the work
// there is. The reduce of a large key copies nothing either: see ChainedSum, which comes before
// apply.
//
// Tensors on GPUs add a download before and an upload after. Each direction has a stream of its
// own, so while the CPU applies one key, later ones come down and earlier ones go up.
class LocalExchange final : public Exchange {
 public:
  LocalExchange(ShmCoordinator& group, CallQueue& queue, std::deque<LocalKey>& keys, Owner& owner);

  Outcome Progress() override;
  Stall Explain(KeyId key, std::uint64_t round) override;
  void Halt() noexcept override;

 private:
  enum class Step : std::uint8_t { kPublish, kAdd, kApply, kCollect, kFinish };

  struct Open {
    Operation* operation;
    Step next;
    bool gone = false;  // Finished, on the wait list, or away.
  };

  struct Streams {
    std::unique_ptr<Stream> down;
    std::unique_ptr<Stream> up;
  };

  void Admit();
  void StartCopies(Staging& staging, const std::vector<Staging::Copy>& copies,
                   std::unique_ptr<Stream> Streams::* direction);
  bool StillCopying(const Operation& operation);

  void Prefetch(const Open& open) const;

  // Adds the step's work to the batch if it can be done. Once the batch has run, Announce tells
  // the others, and returns true if they have been waiting for just that.
  bool Prepare(Open& open);
  bool Announce(Open& open);

  Decision Decide(const Operation& operation, const LocalKey& key) const;
  void PreparePublish(const Operation& operation, LocalKey& key);
  bool PrepareApply(const Operation& operation, LocalKey& key, Decision decision);
  void PrepareCollect(const Operation& operation, const LocalKey& key);
  void AddPeerTensors(int rank, const LocalKey& key);

  ShmCoordinator& group_;
  SharedHeap& heap_;
  CallQueue& queue_;
  std::deque<LocalKey>& keys_;
  Owner& owner_;
  CpuBatch batch_;
  std::vector<Open> open_;  // In the order of service.
  WaitList<Open> wait_list_;
  std::unordered_map<KeyId, Open> away_;  // Steps that the owner has yet to finish,
  std::vector<Open> back_;                // and those that it just has.

  std::map<Gpu*, Streams> streams_;
  bool copying_ = false;  // The last look found a GPU at work.

  // Scratch, kept so that a step allocates nothing.
  std::vector<Open*> prepared_;
  std::vector<const void*> gradients_;
  std::vector<void*> outs_;
  std::vector<SharedValue*> views_;
};

}  // namespace gradkv
