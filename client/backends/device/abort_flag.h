#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "common/device/device.h"

namespace gradkv {

// A collective that is aborted ends with garbage in its buffers, and what was queued behind it
// still runs. By then a stream-ordered call has returned, and the script may be saving its weights.
// So the launches that write those look at this first.
class AbortFlag {
 public:
  // Its eight bytes are in no ledger.
  explicit AbortFlag(const std::shared_ptr<Gpu>& gpu)
      : on_host_(Word(gpu->HostMemory())),
        on_gpu_(Word(gpu)),
        flag_(new (on_host_.data()) Flag(0)) {}

  void Set() noexcept { *flag_ = 1; }

  void FreeOnGpu() { on_gpu_ = {}; }

  // For launches that are queued next on that stream. They would be slow to read the host's.
  const std::uint32_t* Queue(Stream& stream) const {
    stream.Copy(on_gpu_.data(), on_host_.data(), sizeof(Flag));
    return reinterpret_cast<const std::uint32_t*>(on_gpu_.data());
  }

 private:
  using Flag = std::atomic<std::uint32_t>;

  static Buffer Word(std::shared_ptr<MemorySource> source) {
    return std::make_shared<Pool>("a flag", std::move(source), std::nullopt)
        ->Allocate(sizeof(Flag), Purpose::kStaging);
  }

  Buffer on_host_;
  Buffer on_gpu_;
  Flag* flag_;
};

}  // namespace gradkv
