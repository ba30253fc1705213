#include "server/shards/budget.h"

#include <algorithm>
#include <new>

namespace gradkv::server {
namespace {

constexpr std::align_val_t kCacheLine{64};

}  // namespace

void* Budget::Allocate(std::size_t bytes) {
  const std::scoped_lock lock(mu_);
  void* const data =
      bytes > limit_ - used_ ? nullptr : operator new(bytes, kCacheLine, std::nothrow);
  if (data != nullptr) used_ += bytes;
  peak_ = std::max(peak_, used_);
  return data;
}

void Budget::Free(void* data, std::size_t bytes) noexcept {
  operator delete(data, kCacheLine);
  const std::scoped_lock lock(mu_);
  used_ -= bytes;
}

std::size_t Budget::FreeBytes() {
  const std::scoped_lock lock(mu_);
  return limit_ - used_;
}

std::size_t Budget::peak() const {
  const std::scoped_lock lock(mu_);
  return peak_;
}

}  // namespace gradkv::server
