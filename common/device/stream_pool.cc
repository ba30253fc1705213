#include "common/device/stream_pool.h"

#include <utility>
#include <vector>

namespace gradkv {

StreamPool::StreamPool(const std::shared_ptr<Gpu>& gpu, std::optional<std::size_t> limit)
    : pool_(std::make_shared<Pool>(gpu->name(), gpu, limit)) {
  pool_->OnShortage([this] { Trim(); });
}

template <typename Predicate>
std::optional<StreamPool::Block> StreamPool::Take(std::size_t bytes, Predicate fits) {
  const std::scoped_lock lock(mu_);
  for (auto [it, end] = cached_.equal_range(bytes); it != end; ++it) {
    if (fits(it->second)) return std::move(cached_.extract(it).mapped());
  }
  return std::nullopt;
}

// Another stream's block comes last, since waiting for it ends the overlap between the two.
Buffer StreamPool::Borrow(std::size_t bytes, Stream* stream) {
  std::optional<Block> block = Take(bytes, [stream](const Block& b) { return b.stream == stream; });
  if (!block) block = Take(bytes, [](const Block& b) { return b.stream == nullptr; });
  if (!block) {
    if (Buffer fresh = pool_->TryAllocate(bytes, Purpose::kStaging)) return fresh;
    block = Take(bytes, [stream](const Block& b) { return stream != nullptr || b.idle(); });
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

std::size_t StreamPool::Trim() {
  std::vector<Buffer> freed;  // After the lock has gone.
  std::size_t bytes = 0;
  const std::scoped_lock lock(mu_);
  for (auto it = cached_.begin(); it != cached_.end();) {
    if (!it->second.idle()) {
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
