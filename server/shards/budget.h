#pragma once

#include <cstddef>
#include <mutex>

#include "common/memory/pool.h"

namespace gradkv::server {

// The server's memory under --memory-limit. Each attempt has a pool of its own over it.
class Budget final : public MemorySource {
 public:
  explicit Budget(std::size_t limit) : limit_(limit) {}

  void* Allocate(std::size_t bytes) override;
  void Free(void* data, std::size_t bytes) noexcept override;
  std::size_t FreeBytes() override;

  std::size_t limit() const { return limit_; }
  std::size_t peak() const;

 private:
  const std::size_t limit_;
  mutable std::mutex mu_;
  std::size_t used_ = 0;
  std::size_t peak_ = 0;
};

}  // namespace gradkv::server
