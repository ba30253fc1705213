#include "common/device/stream_pool.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/memory/slabs.h"

namespace gradkv {
namespace {

std::shared_ptr<Pool> PoolOn(const std::shared_ptr<Gpu>& gpu, bool on_host,
                             std::optional<std::size_t> limit) {
  std::shared_ptr<MemorySource> source = on_host ? gpu->HostMemory() : gpu;
  if (gpu->device().kind == Device::Kind::kCuda) source = std::make_shared<Slabs>(source);
  return std::make_shared<Pool>(on_host ? "host" : gpu->name(), std::move(source), limit);
}

}  // namespace

StreamPool::StreamPool(const std::shared_ptr<Gpu>& gpu, std::optional<std::size_t> limit, Side side)
    : pool_(PoolOn(gpu, side == Side::kHost, limit)) {
  pool_->OnShortage([this] { Evict(/*spare_reserve=*/true); });
}

template <typename Predicate>
std::optional<StreamPool::Block> StreamPool::Take(std::size_t bytes, const Stream* stream,
                                                  Predicate fits) {
  const std::scoped_lock lock(mu_);
  if (stream == nullptr && IsTheReserve(bytes)) return std::nullopt;
  for (auto [it, end] = cached_.equal_range(bytes); it != end; ++it) {
    if (fits(it->second)) return std::move(cached_.extract(it).mapped());
  }
  return std::nullopt;
}

// Another stream's block comes last, since waiting for it ends the overlap between the two.
Buffer StreamPool::Borrow(std::size_t bytes, Stream* stream) {
  if (stream != nullptr) bytes = std::max(bytes, reserve_.load());
  std::optional<Block> block =
      Take(bytes, stream, [stream](const Block& b) { return b.stream == stream; });
  if (!block) block = Take(bytes, stream, [](const Block& b) { return b.stream == nullptr; });
  if (!block) {
    if (Buffer fresh = pool_->TryAllocate(bytes, Purpose::kStaging)) return fresh;
    block = Take(bytes, stream, [stream](const Block& b) { return stream != nullptr || b.idle(); });
    if (!block) return pool_->Allocate(bytes, Purpose::kStaging);
    if (stream != nullptr && block->last_use) stream->Wait(*block->last_use);
  }
  block->buffer.Repurpose(Purpose::kStaging);
  return std::move(block->buffer);
}

void StreamPool::Return(Buffer buffer, Stream* stream) {
  buffer.Repurpose(Purpose::kCached);
  const std::size_t bytes = buffer.size();
  Block block{std::move(buffer), stream, stream == nullptr ? nullptr : stream->Record()};
  const std::scoped_lock lock(mu_);
  cached_.emplace(bytes, std::move(block));
}

void StreamPool::Reserve(std::size_t bytes, std::size_t count) {
  std::unique_lock lock(mu_);
  const std::size_t cached = cached_.count(bytes);
  lock.unlock();
  for (std::size_t i = cached; i < count; ++i)
    Return(pool_->Allocate(bytes, Purpose::kStaging), nullptr);
  reserve_ = bytes;
}

std::size_t StreamPool::Evict(bool spare_reserve) {
  std::vector<Buffer> freed;  // After the lock has gone.
  std::size_t bytes = 0;
  const std::scoped_lock lock(mu_);
  for (auto it = cached_.begin(); it != cached_.end();) {
    if ((spare_reserve && IsTheReserve(it->first)) || !it->second.idle()) {
      ++it;
      continue;
    }
    bytes += it->first;
    freed.push_back(std::move(it->second.buffer));
    it = cached_.erase(it);
  }
  return bytes;
}

}  // namespace gradkv
