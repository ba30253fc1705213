// The seam to GPUs. Behind it are CUDA with NCCL, and emulated devices. All that is queued runs
// later, in its stream's order; only an event orders one stream after another. Threads may share
// any of these objects, and no call changes the thread's current CUDA device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "common/kernels/cuda/launch.h"
#include "common/memory/pool.h"
#include "gradkv/tensor.h"

namespace gradkv {

// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  virtual bool Done() = 0;
  virtual void Synchronize() = 0;
};

class Stream {
 public:
  virtual ~Stream() = default;

  // Either side may be on the host. Unless that side is pinned, the call may block.
  virtual void Copy(void* to, const void* from, std::size_t bytes) = 0;

  virtual void Launch(const UpdateLaunch& launch) = 0;
  virtual void Launch(const MoveLaunch& launch) = 0;

  // Runs `work` on the host when its turn comes. It may not throw, wait for a GPU or call one.
  virtual void Call(std::function<void()> work) = 0;

  virtual std::shared_ptr<Event> Record() = 0;
  virtual void Wait(const Event& event) = 0;

  void Synchronize() { Record()->Synchronize(); }
};

class Gpu : public MemorySource {
 public:
  virtual std::string name() const = 0;  // "cuda:0" or "emu:0".
  virtual std::string uuid() const = 0;  // The same in every process that has this GPU.
  virtual Device device() const = 0;     // Of its tensors. An emulated device's are on the host.
  virtual std::size_t TotalBytes() = 0;

  // Before any launch. Loading later could wait for a running collective.
  virtual void LoadKernels() = 0;

  virtual std::unique_ptr<Stream> NewStream() = 0;

  // The stream that a TensorView names. Use it on the thread that made the call.
  virtual std::unique_ptr<Stream> CallerStream(void* handle) = 0;

  // Pins whole pages of host memory for every GPU, until the result is dropped.
  virtual std::shared_ptr<void> Pin(void* data, std::size_t bytes) = 0;

  // Pinned host memory on this GPU's NUMA node. Kernels may use it too, across the bus.
  virtual std::shared_ptr<MemorySource> HostMemory() = 0;

  // The cores of that node, as in "0-15,32-47". Empty if they are not known.
  virtual std::string NearbyCores() const = 0;
};

// What a collective can sum.
enum class Wire : std::uint8_t { kFloat32, kFloat64, kUInt8, kUInt32, kUInt64 };

constexpr std::size_t WireSize(Wire wire) {
  if (wire == Wire::kUInt8) return 1;
  return wire == Wire::kFloat32 || wire == Wire::kUInt32 ? 4 : 8;
}

// One process's GPUs in a ring of N. All processes must queue the same collectives in the same
// order, in which they then run, whatever their streams. No call waits for a peer.
class Communicator {
 public:
  // One for each of the process's GPUs, in order. The buffer is N columns of `count` elements.
  struct Member {
    Stream* stream;
    void* buffer;
  };

  virtual ~Communicator() = default;  // Aborts, unless it has finished.

  // True once the last call has taken effect. Until then, make no other and leave its streams
  // alone. Throws if the communicator has failed or was aborted.
  virtual bool Ready() = 0;

  // In place. Afterwards GPU i's column i holds the sum of everyone's.
  virtual void ReduceScatter(std::span<const Member> members, std::size_t count, Wire wire) = 0;

  // In place. Afterwards everyone's column i holds GPU i's.
  virtual void AllGather(std::span<const Member> members, std::size_t column_bytes) = 0;

  // Both of those in one call.
  virtual void AllReduce(std::span<const Member> members, std::size_t count, Wire wire) = 0;

  // Collective. The clean end; it is over once Ready.
  virtual void Finish() = 0;

  // Ends the running collectives, whose results are then undefined. Any thread, at any time.
  virtual void Abort() noexcept = 0;
};

class Platform {
 public:
  virtual ~Platform() = default;

  // Throws kUnavailable, and says why, if there is no such GPU. It touches no other.
  virtual std::shared_ptr<Gpu> Open(int index) = 0;
  virtual int Count() = 0;

  // Throws kUnavailable if there is nothing to run collectives with.
  virtual void LoadCollectives() = 0;

  // One process makes an id, and all connect with it. `gpus` take the ranks from `first` on.
  virtual std::string NewCommunicatorId() = 0;
  virtual std::unique_ptr<Communicator> Connect(std::string_view id,
                                                std::span<const std::shared_ptr<Gpu>> gpus,
                                                int first, int size) = 0;
};

// Throws kUnavailable with the reason: not built, no driver, or no device.
std::shared_ptr<Platform> OpenCuda();

// False if OpenCuda is sure to throw. It does not start the driver, which would break a fork.
bool CudaMayExist();

// Devices of GRADKV_EMU_MEMORY bytes each, in host memory. They prove logic, and never speed.
std::shared_ptr<Platform> OpenEmulated();

// What all the emulated devices of this process have been asked to do.
struct EmulatedCounts {
  std::uint64_t collectives = 0;
  std::uint64_t host_waits = 0;  // Calls of Synchronize.
  std::uint64_t bytes_down = 0;  // Into pinned memory,
  std::uint64_t bytes_up = 0;    // and out of it.
};
EmulatedCounts CountEmulated();

// While they are held, polling runs nothing, and a wait runs nothing that was queued after its
// event. So a host that polls for them hangs, and one that lacks a wait reads old values.
void HoldEmulated(bool held);

}  // namespace gradkv
