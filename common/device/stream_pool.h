#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "common/device/device.h"
#include "common/memory/pool.h"

namespace gradkv {

// A GPU's pool, with a cache for memory that is needed again at every step. Asking the driver is
// slow, and freeing waits for the whole GPU.
//
// The cache is ordered by stream: a block may be returned as soon as its last use is *queued*. The
// same stream can take it again at once, and another first waits for that use. So the host can
// queue any number of buckets through two blocks. Thread-safe.
class StreamPool {
 public:
  enum class Side : std::uint8_t { kGpu, kHost };  // The second is Gpu::HostMemory.

  StreamPool(const std::shared_ptr<Gpu>& gpu, std::optional<std::size_t> limit,
             Side side = Side::kGpu);
  StreamPool(const StreamPool&) = delete;
  StreamPool& operator=(const StreamPool&) = delete;
  ~StreamPool() { pool_->OnShortage(nullptr); }

  // For lasting memory. It empties the cache before it gives up.
  Pool& pool() const { return *pool_; }

  // With no stream, the block is idle when it comes, and must be idle when it goes back.
  Buffer Borrow(std::size_t bytes, Stream* stream);
  void Return(Buffer buffer, Stream* stream);

  // Makes sure that `count` such blocks are cached, and keeps one for streams from then on: a
  // shortage does not free it. It touches no stream, since NCCL may have them.
  void Reserve(std::size_t bytes, std::size_t count = 1);

  // Frees the cached blocks that no stream is still using. Returns their bytes.
  std::size_t Trim() { return Evict(/*spare_reserve=*/false); }

 private:
  struct Block {
    Buffer buffer;
    const Stream* stream = nullptr;
    std::shared_ptr<Event> last_use;

    bool idle() const { return !last_use || last_use->Done(); }
  };

  template <typename Predicate>
  std::optional<Block> Take(std::size_t bytes, const Stream* stream, Predicate fits);
  std::size_t Evict(bool spare_reserve);
  bool IsTheReserve(std::size_t bytes) const {
    return bytes == reserve_ && cached_.count(bytes) == 1;
  }

  const std::shared_ptr<Pool> pool_;
  std::mutex mu_;
  std::atomic<std::size_t> reserve_ = 0;
  std::multimap<std::size_t, Block> cached_;  // By size. Steps repeat, so sizes match exactly.
};

}  // namespace gradkv
