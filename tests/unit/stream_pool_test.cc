#include "common/device/stream_pool.h"

#include <array>

#include "tests/conformance/expect.h"

namespace gradkv {
namespace {

constexpr std::size_t kBlock = 64;

class StreamPoolTest : public testing::Test {
 protected:
  std::shared_ptr<Platform> platform = OpenEmulated();
  std::shared_ptr<Gpu> gpu = platform->Open(0);
  std::unique_ptr<Stream> first = gpu->NewStream();
  std::unique_ptr<Stream> second = gpu->NewStream();
};

TEST_F(StreamPoolTest, EachStreamGetsItsOwnBlockBack) {
  StreamPool pool(gpu, std::nullopt);
  for (int step = 0; step < 5; ++step) {
    for (Stream* stream : {first.get(), second.get()}) {
      pool.Return(pool.Borrow(kBlock, stream), stream);
    }
  }
  EXPECT_EQ(pool.pool().Usage().cached, 2 * kBlock);
  EXPECT_EQ(pool.pool().Usage().peak, 2 * kBlock);
}

TEST_F(StreamPoolTest, AtTheLimitAnotherStreamWaitsForTheLastUse) {
  StreamPool pool(gpu, kBlock);
  const std::array<int, 2> written = {1, 2};
  std::array<int, 2> read = {};
  Buffer block = pool.Borrow(kBlock, first.get());
  std::byte* const data = block.data();
  first->Copy(data, written.data(), sizeof(int));
  pool.Return(std::move(block), first.get());

  block = pool.Borrow(kBlock, second.get());
  EXPECT_EQ(block.data(), data);
  second->Copy(read.data(), data, sizeof(int));
  second->Copy(data, &written[1], sizeof(int));
  second->Synchronize();
  first->Copy(&read[1], data, sizeof(int));
  first->Synchronize();
  EXPECT_EQ(read, written);
}

TEST_F(StreamPoolTest, TheCacheMakesRoomBeforeTheLimitRefuses) {
  StreamPool pool(gpu, 2 * kBlock);
  pool.Return(pool.Borrow(kBlock, first.get()), first.get());
  const Buffer lasting = pool.pool().Allocate(2 * kBlock, Purpose::kWeights);
  EXPECT_EQ(pool.pool().Usage().cached, 0U);
  conformance::ExpectError(ErrorCode::kResourceExhausted, {"emu:0", "memory_limit"},
                           [&] { pool.Borrow(kBlock, first.get()); });
}

TEST_F(StreamPoolTest, TrimLeavesWhatIsBorrowedOrStillInUse) {
  StreamPool pool(gpu, std::nullopt);
  const std::array gpus = {gpu};
  const std::string id = platform->NewCommunicatorId();
  const auto ring = platform->Connect(id, gpus, 0, 2);
  const auto silent_peer = platform->Connect(id, gpus, 1, 2);
  const Buffer borrowed = pool.Borrow(kBlock, nullptr);
  Buffer busy = pool.Borrow(2 * kBlock, first.get());
  const Communicator::Member member = {first.get(), busy.data()};
  ring->AllGather({&member, 1}, kBlock);
  pool.Return(std::move(busy), first.get());
  pool.Return(pool.Borrow(4 * kBlock, second.get()), second.get());

  EXPECT_EQ(pool.Trim(), 4 * kBlock);
  ring->Abort();
  EXPECT_EQ(pool.Trim(), 2 * kBlock);
  EXPECT_EQ(pool.pool().Usage().total, kBlock);
}

TEST_F(StreamPoolTest, ReserveAddsABlockOnlyIfNoneOfThatSizeIsCached) {
  StreamPool pool(gpu, std::nullopt);
  pool.Reserve(kBlock);
  pool.Return(pool.Borrow(kBlock, first.get()), first.get());
  pool.Reserve(kBlock);
  EXPECT_EQ(pool.pool().Usage().peak, kBlock);
  pool.Reserve(2 * kBlock);
  EXPECT_EQ(pool.pool().Usage().cached, 3 * kBlock);
}

}  // namespace
}  // namespace gradkv
