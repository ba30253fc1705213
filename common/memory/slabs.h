#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "common/memory/free_list.h"
#include "common/memory/pool.h"

namespace gradkv {

// Cuts shards out of larger allocations. A GPU's driver rounds anything above 1 MiB up to a
// multiple of 2 MiB, so shards just over 1 MiB would take nearly twice what the ledger says.
// Freeing a shard does not wait for the GPU, so nothing else comes from a slab.
class Slabs final : public MemorySource {
 public:
  static constexpr std::size_t kSlabBytes = std::size_t{20} << 20;

  explicit Slabs(std::shared_ptr<MemorySource> source) : source_(std::move(source)) {}

  void* Allocate(std::size_t bytes) override { return source_->Allocate(bytes); }
  void* AllocateShard(std::size_t bytes) override;
  void Free(void* data, std::size_t bytes) noexcept override;
  std::size_t FreeBytes() override { return source_->FreeBytes(); }

 private:
  struct Slab {
    std::size_t size = 0;
    std::size_t used = 0;
    FreeList free = {};  // Of offsets.
  };

  const std::shared_ptr<MemorySource> source_;
  std::mutex mu_;
  std::map<std::byte*, Slab> slabs_;
};

}  // namespace gradkv
