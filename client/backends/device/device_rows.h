#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "client/backends/device/device_key.h"
#include "client/backends/device/ring.h"
#include "client/runtime/row_exchange.h"
#include "common/device/launcher.h"

namespace gradkv {

// What a worker does with its own shards outside the ring. Rows differ in number from worker to
// worker, and one worker may read alone, so they go through the host and not through NCCL.
//
// It uses the GPUs' side streams and waits for them. One thread at a time.
class DeviceRows final : public RowOwner {
 public:
  DeviceRows(ShmCoordinator& group, std::deque<DeviceKey>& keys, Ring& ring)
      : group_(group), keys_(keys), ring_(ring) {}

  std::string_view name(KeyId key) const override { return keys_[key].name; }
  RowDescriptor& descriptor(KeyId key, int rank) const override {
    return keys_[key].announcement(rank).rows;
  }
  void Apply(KeyId id, std::span<const RowBlock* const> blocks) override;

  // Copies the runs that this worker owns to their places in `out`, on the host.
  void Read(KeyId id, Array array, float unwritten, const Rows& rows, void* out);

  // Copies this worker's shards to shared memory, for those that stay when the ring ends.
  void Spill();

  std::vector<Norms> AverageNorms(std::span<const KeyId> ids);

  // One GPU's share of them, to `out` on that GPU. This one waits for nothing.
  void QueueNorms(std::span<const KeyId> ids, std::size_t gpu, Stream& stream, Norms* out);

  void Clear() { blocks_.clear(); }

 private:
  class Window;

  Window WindowOn(std::size_t gpu);
  void Spill(const DeviceKey& key, Array array);

  ShmCoordinator& group_;
  std::deque<DeviceKey>& keys_;
  Ring& ring_;
  Launcher launcher_;
  std::vector<Buffer> blocks_;  // For windows, by GPU, from their first use on.
};

// Writes `size` elements to a GPU, a window at a time. `make` fills each window on the host.
void Upload(Stream& stream, void* to, std::size_t size, std::size_t element_bytes,
            const std::function<void(std::size_t first, std::size_t count, void* window)>& make);

}  // namespace gradkv
