#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "client/backends/device/device_key.h"
#include "client/backends/device/ring.h"
#include "client/runtime/call_queue.h"
#include "client/runtime/gpu_set.h"

namespace gradkv {

// Where one operation's tensors are among this worker's GPUs.
struct Placement final : Attachment {
  struct Out {
    std::size_t gpu;
    void* data;
  };
  struct Copy {
    std::shared_ptr<StreamPool> memory;
    Buffer buffer;
  };

  ~Placement() override;

  std::vector<const void*> gradients;  // By GPU. Null counts as zero.
  std::vector<Out> outs;
  std::vector<void*> host_outs;
  std::shared_ptr<const Fence> fence;

  std::vector<Copy> copies;     // Of a push's gradients, and of any that were on the host.
  bool stream_ordered = false;  // The call asks for that, and has no out that the host must fill.
  bool finished = false;
};

// Throws kInvalidArgument for tensors that do not suit the GPUs. Call it on the caller's thread.
Attachments PlaceTensors(const Request& request, const std::deque<DeviceKey>& keys, Ring& ring,
                         GpuSet& gpus);

}  // namespace gradkv
