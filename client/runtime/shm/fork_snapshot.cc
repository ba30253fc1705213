#include "client/runtime/shm/fork_snapshot.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "common/core/tensor.h"
#include "common/memory/host_memory.h"

namespace gradkv {
namespace {

class Snapshot {
 public:
  // Never destroyed: a tensor may be freed while the program exits.
  static Snapshot& Get() {
    static Snapshot* const snapshot = [] {
      pthread_atfork([] { Get().BeforeFork(); }, [] { Get().mu_.unlock(); },
                     [] { Get().InChild(); });
      return new Snapshot;
    }();
    return *snapshot;
  }

  // No bytes remove it.
  void Set(std::byte* tensor, std::size_t bytes) {
    const std::scoped_lock lock(mu_);
    Free();
    tensors_.erase(tensor);
    if (bytes > 0) tensors_.emplace(tensor, bytes);
  }

  void Drop() {
    if (copy_ == nullptr) return;
    const std::scoped_lock lock(mu_);
    Free();
  }

 private:
  struct Pages {
    std::byte* begin;
    std::byte* end;
  };

  void Free() {
    if (std::byte* const copy = copy_.exchange(nullptr)) munmap(copy, bytes_);
  }

  void Allocate() {
    runs_.clear();
    bytes_ = 0;
    for (const auto& [tensor, bytes] : tensors_) {
      std::byte* const begin = tensor - (reinterpret_cast<std::uintptr_t>(tensor) % PageSize());
      std::byte* const end = begin + RoundUp(tensor + bytes - begin, PageSize());
      if (runs_.empty() || runs_.back().end < begin) runs_.push_back({begin, begin});
      bytes_ += end - std::exchange(runs_.back().end, end);
    }
    void* const copy = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (copy != MAP_FAILED) copy_ = static_cast<std::byte*>(copy);
  }

  // Pages that have not changed stay shared with earlier children.
  void BeforeFork() {
    mu_.lock();
    if (copy_ == nullptr) Allocate();
    std::byte* to = copy_;
    for (std::size_t i = 0; to != nullptr && i < runs_.size(); ++i) {
      for (std::byte* from = runs_[i].begin; from < runs_[i].end; from += PageSize()) {
        if (std::memcmp(to, from, PageSize()) != 0) std::memcpy(to, from, PageSize());
        to += PageSize();
      }
    }
  }

  // With no room for a copy, a fault at the first use is better than another moment's values.
  void InChild() {
    std::byte* from = copy_.exchange(nullptr);
    for (const auto& [begin, end] : runs_) {
      const std::size_t bytes = end - begin;
      if (from == nullptr ||
          mremap(from, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, begin) == MAP_FAILED) {
        mprotect(begin, bytes, PROT_NONE);
      }
      if (from != nullptr) from += bytes;
    }
    tensors_.clear();
    mu_.unlock();
  }

  std::mutex mu_;
  std::map<std::byte*, std::size_t> tensors_;
  std::vector<Pages> runs_;
  std::atomic<std::byte*> copy_ = nullptr;  // Of the runs, end to end.
  std::size_t bytes_ = 0;
};

}  // namespace

std::shared_ptr<void> SnapshotAtFork(const Tensor& tensor) {
  auto* const data = static_cast<std::byte*>(tensor.data);
  Snapshot::Get().Set(data, tensor.bytes());
  return {data, [owner = tensor.owner](std::byte* at) { Snapshot::Get().Set(at, 0); }};
}

void DropForkSnapshot() { Snapshot::Get().Drop(); }

}  // namespace gradkv
