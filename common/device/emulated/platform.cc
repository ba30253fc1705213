#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>
#include <utility>

#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/tensor.h"
#include "common/core/text.h"
#include "common/device/device.h"
#include "common/device/emulated/meter.h"
#include "common/device/emulated/ring.h"
#include "common/device/emulated/stream.h"
#include "common/memory/host_memory.h"

namespace gradkv {
namespace emulated {
namespace {

constexpr int kDevices = 1024;
constexpr std::size_t kAlignment = 256;  // As cudaMalloc's.

// Everything in a process that uses "emu:0" shares its capacity, as on a GPU.
std::atomic<std::size_t>& UsedBytes(int index) {
  static std::array<std::atomic<std::size_t>, kDevices> used = {};
  return used[index];
}

// Full of NaN, so that reading it too early shows.
void* AllocateGarbage(std::size_t bytes) {
  if (!HostHasRoomFor(bytes)) return nullptr;
  void* const data = std::aligned_alloc(kAlignment, RoundUp(bytes + 1, kAlignment));
  return data == nullptr ? nullptr : std::memset(data, 0xff, bytes);
}

class EmulatedHostMemory final : public MemorySource {
 public:
  explicit EmulatedHostMemory(std::shared_ptr<Timeline> timeline)
      : timeline_(std::move(timeline)) {}

  void* Allocate(std::size_t bytes) override {
    void* const data = AllocateGarbage(bytes);
    if (data != nullptr) Meter::Get().AddPinned(data, bytes);
    return data;
  }

  void Free(void* data, std::size_t /*bytes*/) noexcept override {
    timeline_->Run();  // CUDA waits for the GPU here.
    Meter::Get().RemovePinned(data);
    std::free(data);
  }

  std::size_t FreeBytes() override { return AvailableHostBytes(); }

 private:
  const std::shared_ptr<Timeline> timeline_;
};

class EmulatedGpu final : public Gpu {
 public:
  EmulatedGpu(std::shared_ptr<Timeline> timeline, int index, std::size_t capacity)
      : timeline_(std::move(timeline)), index_(index), capacity_(capacity) {}

  std::string name() const override { return fmt::format("emu:{}", index_); }
  std::string uuid() const override { return fmt::format("{} of process {}", name(), getpid()); }
  Device device() const override { return {}; }
  std::size_t TotalBytes() override { return capacity_; }

  std::size_t FreeBytes() override {
    return std::min(capacity_ - std::min(capacity_, UsedBytes(index_).load()),
                    AvailableHostBytes());
  }

  void* Allocate(std::size_t bytes) override {
    const bool fits = UsedBytes(index_).fetch_add(bytes) + bytes <= capacity_;
    void* const data = fits ? AllocateGarbage(bytes) : nullptr;
    if (data == nullptr) UsedBytes(index_) -= bytes;
    return data;
  }

  void Free(void* data, std::size_t bytes) noexcept override {
    timeline_->Run();  // CUDA waits for the GPU here.
    std::free(data);
    UsedBytes(index_) -= bytes;
  }

  void LoadKernels() override {}
  std::unique_ptr<Stream> NewStream() override {
    return std::make_unique<EmulatedStream>(timeline_);
  }

  std::unique_ptr<Stream> CallerStream(void* /*handle*/) override {
    return std::make_unique<EmulatedStream>(timeline_, /*is_callers=*/true);
  }

  std::shared_ptr<void> Pin(void* data, std::size_t bytes) override {
    Meter::Get().AddPinned(data, bytes);
    return {data, [](void* pinned) { Meter::Get().RemovePinned(pinned); }};
  }

  std::shared_ptr<MemorySource> HostMemory() override {
    return std::make_shared<EmulatedHostMemory>(timeline_);
  }

  std::string NearbyCores() const override { return {}; }

 private:
  const std::shared_ptr<Timeline> timeline_;
  const int index_;
  const std::size_t capacity_;
};

class EmulatedPlatform final : public Platform {
 public:
  std::shared_ptr<Gpu> Open(int index) override {
    if (index >= 0 && index < kDevices)
      return std::make_shared<EmulatedGpu>(timeline_, index, capacity_);
    throw MakeError(ErrorCode::kUnavailable, "there is no emu:{}. Use emu:0 to emu:{}.", index,
                    kDevices - 1);
  }

  int Count() override { return kDevices; }
  void LoadCollectives() override {}

  std::string NewCommunicatorId() override {
    const std::scoped_lock lock(mu_);
    return files_.emplace_back().id();
  }

  std::unique_ptr<Communicator> Connect(std::string_view id,
                                        std::span<const std::shared_ptr<Gpu>> gpus, int first,
                                        int size) override {
    return JoinRing(timeline_, id, first, static_cast<int>(gpus.size()), size);
  }

 private:
  const std::size_t capacity_ =
      ParseBytes(GetEnv("GRADKV_EMU_MEMORY").value_or("16GiB"), "GRADKV_EMU_MEMORY");
  const std::shared_ptr<Timeline> timeline_ = std::make_shared<Timeline>();
  std::mutex mu_;
  std::list<RingFile> files_;
};

}  // namespace
}  // namespace emulated

std::shared_ptr<Platform> OpenEmulated() { return std::make_shared<emulated::EmulatedPlatform>(); }

}  // namespace gradkv
