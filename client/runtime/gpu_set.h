#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "common/device/device.h"
#include "gradkv/backend.h"

namespace gradkv {

// Points in some GPUs' streams, such as the end of the work that a caller had queued.
class Fence {
 public:
  void Add(Gpu* gpu, std::shared_ptr<Event> event) { points_.emplace_back(gpu, std::move(event)); }

  // Orders `stream`, which is one of `gpu`'s, after the points on that GPU.
  void Order(const Gpu* gpu, Stream& stream) const;

  // The same for the stream of a caller's tensor. False if there are points, and none on its GPU.
  bool Order(const TensorView& user) const;

  void Synchronize() const noexcept;

 private:
  std::vector<std::pair<Gpu*, std::shared_ptr<Event>>> points_;
};

// The GPUs that one worker may touch: those it names, or with no names, those its tensors are on.
// Thread-safe once open.
class GpuSet {
 public:
  // Throws kInvalidArgument for a bad list. It opens nothing.
  static void CheckNames(const std::vector<std::string>& names);

  // Throws kUnavailable, and says why, for a GPU that is absent. With `exclusive`, Find refuses a
  // tensor on any other.
  void Open(const std::vector<std::string>& names, bool exclusive = true);

  const std::vector<std::shared_ptr<Gpu>>& named() const { return named_; }
  Platform& platform() const { return *platform_; }
  bool emulated() const { return emulated_; }

  // Null for a host tensor. With emulated devices, a tensor's position in its list says which.
  Gpu* Find(const TensorView& tensor, std::size_t position);

  std::shared_ptr<Gpu> Share(const Gpu* found);

  // Call it on the caller's thread.
  std::shared_ptr<const Fence> RecordFence(const Request& request);

  // Bytes of a tensor to and from the host, after its caller's queued work. Both wait for the copy.
  void Read(const TensorView& tensor, std::size_t offset, void* to, std::size_t bytes);
  void Write(const TensorView& tensor, std::size_t offset, const void* from, std::size_t bytes);

 private:
  void Copy(const TensorView& tensor, void* to, const void* from, std::size_t bytes);

  std::vector<std::shared_ptr<Gpu>> named_;
  bool emulated_ = false;
  bool exclusive_ = false;
  std::mutex mu_;
  std::shared_ptr<Platform> platform_;
  std::map<int, std::shared_ptr<Gpu>> cuda_;  // By index.
};

// Two ranks with the same one cannot share a communicator. NCCL lets them share a GPU if their
// NCCL_HOSTID says that they are on two hosts.
std::string NcclIdentity(const Gpu& gpu);

// Waits for what the streams hold, but not for ever: they may be behind the caller's own hung work.
void Quiesce(std::span<Stream* const> streams) noexcept;

}  // namespace gradkv
