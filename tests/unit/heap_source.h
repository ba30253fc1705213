#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <limits>
#include <new>
#include <span>

#include "common/memory/pool.h"

namespace gradkv {

// Memory that shows misuse: it starts as NaN in every floating dtype, and a write past its end
// fails the test when it is freed.
class HeapSource final : public MemorySource {
 public:
  explicit HeapSource(std::size_t capacity = std::numeric_limits<std::size_t>::max())
      : capacity_(capacity) {}

  void* Allocate(std::size_t bytes) override {
    if (bytes > FreeBytes()) return nullptr;
    used_ += bytes;
    auto* data = static_cast<std::byte*>(::operator new(bytes + kGuardBytes, kAlignment));
    std::fill_n(data, bytes, std::byte{0xff});
    std::fill_n(data + bytes, kGuardBytes, kGuard);
    return data;
  }

  void Free(void* data, std::size_t bytes) noexcept override {
    const std::span guard(static_cast<std::byte*>(data) + bytes, kGuardBytes);
    EXPECT_EQ(std::ranges::count(guard, kGuard), std::ssize(guard)) << "written past " << bytes;
    used_ -= bytes;
    ::operator delete(data, kAlignment);
  }

  std::size_t FreeBytes() override { return capacity_ - used_; }
  std::size_t used() const { return used_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  static constexpr std::size_t kGuardBytes = 64;
  static constexpr std::byte kGuard{0xa5};

  std::size_t capacity_;
  std::atomic<std::size_t> used_ = 0;
};

}  // namespace gradkv
