// The pool, and the ledger that it keeps.
#include "common/memory/pool.h"

#include <gtest/gtest.h>

#include <memory>
#include <thread>
#include <vector>

#include "heap_source.h"
#include "tests/conformance/expect.h"

namespace gradkv {
namespace {

using conformance::ExpectError;

class PoolTest : public testing::Test {
 protected:
  std::shared_ptr<Pool> NewPool(std::optional<std::size_t> limit = {}) const {
    return std::make_shared<Pool>("cuda:1", source, limit);
  }

  std::shared_ptr<HeapSource> source = std::make_shared<HeapSource>(4096);
};

TEST_F(PoolTest, CountsEachPurposeAndRemembersThePeak) {
  const auto pool = NewPool();
  {
    const Buffer weights = pool->Allocate(1, Purpose::kWeights);
    const Buffer gradients = pool->Allocate(2, Purpose::kGradients);
    const Buffer state = pool->Allocate(4, Purpose::kOptimizerState);
    const Buffer staging = pool->Allocate(8, Purpose::kStaging);
    const Buffer cached = pool->Allocate(16, Purpose::kCached);
    EXPECT_EQ(pool->Usage(), (MemoryUsage{"cuda:1", 1, 2, 4, 8, 16, 31, 31}));
  }
  const Buffer later = pool->Allocate(5, Purpose::kStaging);
  EXPECT_EQ(pool->Usage(), (MemoryUsage{.place = "cuda:1", .staging = 5, .total = 5, .peak = 31}));
  EXPECT_EQ(source->used(), 5U);
}

TEST_F(PoolTest, TheLimitCanBeReachedButNotPassed) {
  const auto pool = NewPool(1000);
  const Buffer held = pool->Allocate(700, Purpose::kWeights);
  const MemoryUsage before = pool->Usage();
  ExpectError(ErrorCode::kResourceExhausted, {"cuda:1", "301 B", "700 B", "300 B", "memory_limit"},
              [&] { pool->Allocate(301, Purpose::kStaging); });
  EXPECT_EQ(pool->Usage(), before);
  EXPECT_EQ(pool->Allocate(300, Purpose::kStaging).size(), 300U);
}

TEST_F(PoolTest, AFullPlaceIsReportedWithWhatItHasLeft) {
  const auto pool = NewPool();
  const Buffer held = pool->Allocate(4000, Purpose::kWeights);
  const MemoryUsage before = pool->Usage();
  ExpectError(ErrorCode::kResourceExhausted, {"cuda:1", "100 B", "96 B"},
              [&] { pool->Allocate(100, Purpose::kStaging); });
  EXPECT_EQ(pool->Usage(), before);
}

TEST_F(PoolTest, AssigningToABufferFreesWhatItHeld) {
  const auto pool = NewPool();
  Buffer buffer = pool->Allocate(100, Purpose::kWeights);
  buffer = pool->Allocate(10, Purpose::kStaging);
  EXPECT_EQ(pool->Usage().weights, 0U);
  EXPECT_EQ(pool->Usage().staging, 10U);
  buffer = {};
  EXPECT_FALSE(buffer);
  EXPECT_EQ(pool->Usage().staging, 0U);
  EXPECT_EQ(source->used(), 0U);
}

TEST_F(PoolTest, AUsersMemoryKeepsItsPoolAlive) {
  auto pool = NewPool();
  const std::weak_ptr<Pool> watched = pool;
  std::shared_ptr<void> owner = ShareWithUser(pool->Allocate(100, Purpose::kGradients));
  pool.reset();
  EXPECT_EQ(source->used(), 100U);
  owner.reset();
  EXPECT_EQ(source->used(), 0U);
  EXPECT_TRUE(watched.expired());
}

TEST_F(PoolTest, ThreadsMayShareOne) {
  const auto pool = NewPool();
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < 5000; ++i) pool->Allocate(100, Purpose::kStaging);
      });
    }
  }
  EXPECT_EQ(pool->Usage().total, 0U);
  EXPECT_LE(pool->Usage().peak, 400U);
  EXPECT_EQ(source->used(), 0U);
}

}  // namespace
}  // namespace gradkv
