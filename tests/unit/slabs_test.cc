#include "common/memory/slabs.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <limits>
#include <vector>

#include "common/core/tensor.h"

namespace gradkv {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;

// Rounds as a GPU's driver does.
class PagedSource final : public MemorySource {
 public:
  void* Allocate(std::size_t bytes) override {
    if (Cost(bytes) > FreeBytes()) return nullptr;
    held += Cost(bytes);
    return std::malloc(bytes);
  }
  void Free(void* data, std::size_t bytes) noexcept override {
    held -= Cost(bytes);
    std::free(data);
  }
  std::size_t FreeBytes() override { return capacity - held; }

  std::size_t capacity = std::numeric_limits<std::size_t>::max();
  std::size_t held = 0;

 private:
  static std::size_t Cost(std::size_t bytes) {
    return bytes > kMiB ? RoundUp(bytes, 2 * kMiB) : bytes;
  }
};

TEST(Slabs, ShardsJustOverAPageBoundaryCostLittleMoreThanTheLedgerSays) {
  const auto source = std::make_shared<PagedSource>();
  const auto pool = std::make_shared<Pool>("gpu", std::make_shared<Slabs>(source), std::nullopt);
  constexpr std::size_t kShard = kMiB + (kMiB / 8) + 4;
  std::vector<Buffer> shards;
  for (int i = 0; i < 68; ++i) {
    shards.push_back(
        pool->Allocate(kShard, i % 2 == 0 ? Purpose::kWeights : Purpose::kOptimizerState));
    std::memset(shards.back().data(), i, kShard);
  }
  EXPECT_LE(source->held, pool->Usage().total * 105 / 100);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    EXPECT_EQ(shards[i].data()[0], static_cast<std::byte>(i));
    EXPECT_EQ(shards[i].data()[kShard - 1], static_cast<std::byte>(i));
  }

  const std::size_t held = source->held;
  shards[5] = {};
  shards[5] = pool->Allocate(kShard, Purpose::kWeights);
  EXPECT_EQ(source->held, held);
  shards.clear();
  EXPECT_EQ(source->held, 0U);
}

TEST(Slabs, ANearlyFullGpuGivesWhatIsAskedAndNoSlab) {
  const auto source = std::make_shared<PagedSource>();
  source->capacity = 5 * kMiB;
  const auto pool = std::make_shared<Pool>("gpu", std::make_shared<Slabs>(source), std::nullopt);
  const Buffer shard = pool->Allocate(3 * kMiB, Purpose::kWeights);
  EXPECT_EQ(source->held, 4 * kMiB);
  EXPECT_FALSE(pool->TryAllocate(3 * kMiB, Purpose::kWeights));
}

}  // namespace
}  // namespace gradkv
