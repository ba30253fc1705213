#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "client/backends/cpu_round/stager.h"
#include "client/backends/device/ring.h"
#include "client/runtime/collectives.h"
#include "common/engine/buckets.h"

namespace gradkv {

// Sums a host's gradients on its GPUs and gathers the new weights there, so that only the part
// that a worker relays crosses its bus. It serves the two stages of a framework's step, which all
// workers call in one order. So it needs no schedule: the caller's thread issues each collective.
// One thread at a time.
class HostRing {
 public:
  // Collective on the host. Null unless each worker has these keys on a GPU of its own.
  static std::unique_ptr<HostRing> Form(Session& session, GpuSet& gpus,
                                        std::span<const NewKey> keys,
                                        std::optional<std::size_t> limit);

  HostRing(Session& session, GpuSet& gpus, Collectives host, const std::shared_ptr<Gpu>& gpu,
           std::optional<std::size_t> limit);
  HostRing(const HostRing&) = delete;
  HostRing& operator=(const HostRing&) = delete;
  ~HostRing() { Halt(); }

  const Member& member() const { return ring_.members.front(); }

  // Takes what the keys from `first` on need. Admit follows, unless some worker refuses them.
  void Reserve(std::span<const LocalKey> keys, std::span<const NewKey> new_keys, KeyId first,
               Pool& host_pool);
  void Admit() { block_bytes_ = reserved_block_bytes_; }

  // Collective on the host. Whether all are making this call, with tensors that suit the ring.
  bool Takes(const Request& request);

  // The rest are for a call that it takes, once the keys' earlier ones have ended. An error in them
  // fails the store. `gradients_read` gets the points from which those may be freed.
  Attachments Scatter(const Request& request, Fence& gradients_read);
  Attachments StageWeights(const Request& request);

  // Once the round has ended. It returns with the weights complete.
  void Gather(const Request& request);

 private:
  struct Key {
    DType dtype = DType::kFloat32;
    std::vector<Slice> slices = {};  // None if it holds no average, and so has no stages.
    Slice own = {};
    std::shared_ptr<PinnedBuffer> pinned = nullptr;
  };

  // One bucket's turn on a stream, with a block.
  struct Turn {
    const Bucket& bucket;
    DType dtype;
    std::span<const std::size_t> positions;  // In the request, of the keys that `bucket` counts.
    Communicator::Member block;

    std::byte* At(const Bucket::Piece& piece, std::size_t width) const;
  };

  Attachments NewStagings(const Request& request) const;
  void ForEachBucket(const Request& request, const std::function<void(const Turn&)>& issue);
  void Await(const std::function<bool()>& reached = {});  // And until the communicator is ready.
  void Halt() noexcept;

  Session& session_;
  GpuSet& gpus_;
  Collectives host_;
  Ring ring_;
  Launcher launcher_;
  std::vector<Key> keys_;
  std::size_t block_bytes_ = 0;
  std::size_t reserved_block_bytes_ = 0;
  std::size_t most_block_bytes_ = 0;
  std::size_t turns_ = 0;
  std::jthread watchdog_;
};

}  // namespace gradkv
