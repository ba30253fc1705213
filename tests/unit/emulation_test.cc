// The emulated devices are worth something only if they punish what CUDA and NCCL would.
#include <array>
#include <vector>

#include "common/device/device.h"
#include "tests/conformance/expect.h"

namespace gradkv {
namespace {

using conformance::ExpectError;

// One rank of a ring, with a platform of its own as if in another process.
struct Peer {
  Peer(const std::string& id, int rank, int size)
      : ring(platform->Connect(id, gpus, rank, size)), data(size) {}

  std::span<const Communicator::Member> members() {
    member = {stream.get(), data.data()};
    return {&member, 1};
  }

  std::shared_ptr<Platform> platform = OpenEmulated();
  std::vector<std::shared_ptr<Gpu>> gpus = {platform->Open(0)};
  std::unique_ptr<Stream> stream = gpus[0]->NewStream();
  std::unique_ptr<Communicator> ring;
  std::vector<float> data;
  Communicator::Member member = {};
};

class Emulation : public testing::Test {
 protected:
  void Join(int count, int size) {
    for (int rank = 0; rank < count; ++rank) peers.emplace_back(id, rank, size);
  }

  void RunAll() {
    for (bool done = false; !done;) {
      done = true;
      for (const Peer& peer : peers) done &= peer.stream->Record()->Done();
    }
  }

  std::shared_ptr<Platform> platform = OpenEmulated();
  std::string id = platform->NewCommunicatorId();
  std::vector<Peer> peers;
};

TEST_F(Emulation, AMissingWaitGivesAWrongAnswer) {
  const std::shared_ptr<Gpu> gpu = platform->Open(0);
  for (const bool waits : {false, true}) {
    const auto writer = gpu->NewStream();
    const auto reader = gpu->NewStream();
    std::array<int, 3> relay = {7, 0, 0};
    writer->Copy(&relay[1], relay.data(), sizeof(int));
    EXPECT_EQ(relay[1], 0) << "it ran before anybody asked";
    if (waits) reader->Wait(*writer->Record());
    reader->Copy(&relay[2], &relay[1], sizeof(int));
    reader->Synchronize();
    EXPECT_EQ(relay[2], waits ? 7 : 0);
  }
}

// A full queue of calls leaves one such stream for each call and device.
TEST_F(Emulation, ManyDroppedStreamsAllRunWhatTheyHeld) {
  const std::shared_ptr<Gpu> gpu = platform->Open(0);
  const int one = 1;
  std::vector<int> copies(100'000);
  for (int& copy : copies) gpu->NewStream()->Copy(&copy, &one, sizeof(one));
  gpu->NewStream()->Synchronize();
  EXPECT_TRUE(copies == std::vector<int>(copies.size(), one));
}

TEST_F(Emulation, SumsGoRoundTheRingAndEveryRankGathersThem) {
  Join(3, 3);
  const std::array terms = {1.0F, 1e8F, -1e8F};  // The 1 survives only if it comes last.
  for (std::size_t rank = 0; rank < peers.size(); ++rank) {
    Peer& peer = peers[rank];
    peer.data.assign(3, terms[rank]);
    peer.ring->ReduceScatter(peer.members(), 1, Wire::kFloat32);
    peer.ring->AllGather(peer.members(), sizeof(float));
  }
  RunAll();
  for (const Peer& peer : peers) EXPECT_EQ(peer.data, (std::vector<float>{1, 0, 0}));
}

TEST_F(Emulation, CollectivesOfDifferentKindsAreRefused) {
  Join(2, 2);
  peers[0].ring->ReduceScatter(peers[0].members(), 4, Wire::kUInt8);
  peers[1].ring->AllGather(peers[1].members(), 4);
  RunAll();
  for (const Peer& peer : peers) {
    ExpectError(ErrorCode::kInternal, {"would hang", "reduce-scatter", "all-gather"},
                [&] { peer.ring->Ready(); });
  }
}

TEST_F(Emulation, CollectivesOfDifferentCountsAreRefused) {
  Join(2, 2);
  peers[0].ring->AllGather(peers[0].members(), 3);
  peers[1].ring->AllGather(peers[1].members(), 4);
  RunAll();
  ExpectError(ErrorCode::kInternal, {"3 elements", "4 elements"}, [&] { peers[0].ring->Ready(); });
}

TEST_F(Emulation, ACollectiveBeforeAllHaveJoinedIsRefused) {
  Join(1, 2);
  EXPECT_FALSE(peers[0].ring->Ready());
  ExpectError(ErrorCode::kInternal, {"would hang"},
              [&] { peers[0].ring->AllGather(peers[0].members(), 4); });
}

TEST_F(Emulation, ACollectiveWithoutItsPeerRunsUntilItIsAborted) {
  Join(2, 2);
  peers[0].ring->AllGather(peers[0].members(), 4);
  const std::shared_ptr<Event> end = peers[0].stream->Record();
  EXPECT_FALSE(end->Done());
  peers[0].ring->Abort();
  EXPECT_TRUE(end->Done());
  ExpectError(ErrorCode::kInternal, {"aborted"}, [&] { peers[0].ring->Ready(); });
}

}  // namespace
}  // namespace gradkv
