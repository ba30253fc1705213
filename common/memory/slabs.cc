#include "common/memory/slabs.h"

#include <algorithm>
#include <iterator>

#include "common/core/tensor.h"

namespace gradkv {
namespace {

constexpr std::size_t kPage = std::size_t{2} << 20;
constexpr std::size_t kAlignment = 256;

}  // namespace

void* Slabs::AllocateShard(std::size_t bytes) {
  if (bytes <= kPage / 2) return source_->Allocate(bytes);  // The driver packs these itself.
  bytes = RoundUp(bytes, kAlignment);
  const std::scoped_lock lock(mu_);
  for (auto& [base, slab] : slabs_) {
    if (const auto offset = slab.free.Take(bytes)) {
      slab.used += bytes;
      return base + *offset;
    }
  }
  // Room for a whole number of shards like this one, since layers and their state repeat sizes.
  const std::size_t roomy = RoundUp(std::max<std::size_t>(kSlabBytes / bytes, 1) * bytes, kPage);
  for (const std::size_t size : {roomy, RoundUp(bytes, kPage)}) {
    auto* const base = static_cast<std::byte*>(source_->Allocate(size));
    if (base == nullptr) continue;
    Slab& slab = slabs_[base] = {.size = size, .used = bytes};
    if (bytes < size) slab.free.Give(bytes, size - bytes);
    return base;
  }
  return nullptr;
}

void Slabs::Free(void* data, std::size_t bytes) noexcept {
  auto* const at = static_cast<std::byte*>(data);
  std::unique_lock lock(mu_);
  if (const auto after = slabs_.upper_bound(at); after != slabs_.begin()) {
    if (auto& [base, slab] = *std::prev(after); at < base + slab.size) {
      slab.free.Give(at - base, RoundUp(bytes, kAlignment));
      slab.used -= RoundUp(bytes, kAlignment);
      if (slab.used > 0) return;
      data = base;
      bytes = slab.size;
      slabs_.erase(std::prev(after));
    }
  }
  lock.unlock();
  source_->Free(data, bytes);
}

}  // namespace gradkv
