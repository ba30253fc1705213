#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "client/backends/device/abort_flag.h"
#include "client/backends/device/offload.h"
#include "common/device/stream_pool.h"

namespace gradkv {

// One of this worker's GPUs, with what the store keeps on it.
struct Member {
  Member(const std::shared_ptr<Gpu>& device, std::optional<std::size_t> limit)
      : gpu(device),
        streams{device->NewStream(), device->NewStream()},
        side(device->NewStream()),
        memory(std::make_shared<StreamPool>(device, limit)) {}

  std::shared_ptr<Gpu> gpu;

  // Buckets take these in turn, so one is packed or unpacked while another travels.
  std::array<std::unique_ptr<Stream>, 2> streams;

  std::unique_ptr<Stream> side;  // For copies that the host waits for. It holds no collective.
  std::shared_ptr<StreamPool> memory;
  std::unique_ptr<AbortFlag> aborted;  // From Connect on.
};

// All the GPUs of a store, as this worker sees them.
struct Ring {
  std::vector<Member> members;
  std::vector<int> starts;  // Each rank's first owner, then the number of owners.
  int first = 0;            // This worker's first.
  std::unique_ptr<Communicator> communicator;  // Null with one GPU.
  std::unique_ptr<Offload> offload;            // Null if the shards are on the GPUs.

  // Cuts short whatever is queued. Any thread, at any time.
  void Abort() const noexcept {
    for (const Member& member : members) {
      if (member.aborted) member.aborted->Set();
    }
    if (communicator) communicator->Abort();
    if (offload) offload->Halt();
  }

  bool has_buckets() const { return communicator || offload; }

  int size() const { return starts.back(); }
  int workers() const { return static_cast<int>(starts.size()) - 1; }
};

}  // namespace gradkv
