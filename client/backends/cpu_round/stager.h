#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "client/backends/cpu_round/local_key.h"
#include "client/runtime/call_queue.h"
#include "client/runtime/gpu_set.h"

namespace gradkv {

// Shared memory that GPUs can copy to and from while the CPU works.
class PinnedBuffer {
 public:
  PinnedBuffer(Pool& pool, Gpu& gpu, std::size_t bytes);

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

 private:
  std::size_t size_;
  Buffer memory_;
  std::byte* data_;
  std::shared_ptr<void> pin_;
};

// How one operation's tensors reach shared memory. Those on GPUs have been replaced, in its
// transfer, by staging buffers in `pinned`, so the round itself sees host tensors only.
struct Staging final : Attachment {
  struct Copy {
    Gpu* gpu;
    void* to;
    const void* from;
    std::size_t bytes;
  };

  ~Staging() override;

  std::shared_ptr<Buffer> host;  // For private gradients.
  std::shared_ptr<PinnedBuffer> pinned;
  std::vector<Copy> downloads;  // Before the round.
  std::vector<Copy> uploads;    // After it.
  std::shared_ptr<const Fence> fence;
  std::vector<std::shared_ptr<Event>> copying;  // The next step waits for these.

  // The host's GPUs sum and gather it. So `pinned` has this worker's part alone: the float32 sum
  // of all their gradients, or the weights. The transfer's own tensors are not to be touched.
  bool scattered = false;
  bool exact = false;  // Under `distributed`: not to be compressed.
};

// Null for an operation whose tensors need no copy.
inline Staging* StagingOf(const Operation& operation) {
  return static_cast<Staging*>(operation.attachment.get());
}

inline bool IsScattered(const Operation& operation) {
  return StagingOf(operation) != nullptr && StagingOf(operation)->scattered;
}

// Finds each operation its staging. A key keeps its buffers for its operations to use in turn, so
// a steady step allocates nothing; only a push that must copy while they are busy gets others.
// Its owner does the locking.
class Stager {
 public:
  Stager(Pool& pool, SharedHeap& heap, GpuSet& gpus, const CallQueue& queue,
         const std::deque<LocalKey>& keys)
      : pool_(pool), heap_(heap), gpus_(gpus), queue_(queue), keys_(keys) {}

  // Points the request at the staging buffers. A push's gradients are copied now.
  Attachments Stage(Request& request);

  void Clear() { kept_.clear(); }

 private:
  struct Kept {
    std::shared_ptr<Buffer> host;
    std::shared_ptr<PinnedBuffer> pinned;
  };

  std::unique_ptr<Staging> Reserve(const Request& request, const Transfer& transfer);
  void StageGradients(const Request& request, Transfer& transfer, Staging& staging);
  void StageOuts(const Request& request, Transfer& transfer, Staging& staging);

  Pool& pool_;
  SharedHeap& heap_;
  GpuSet& gpus_;
  const CallQueue& queue_;
  const std::deque<LocalKey>& keys_;
  std::vector<Kept> kept_;  // By key.
};

}  // namespace gradkv
