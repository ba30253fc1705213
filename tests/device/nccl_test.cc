// A store under NCCL, when a peer is lost or NCCL is set up otherwise.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>

#include "fake_gpus.h"

namespace gradkv::conformance {
namespace {

using enum ErrorCode;
using namespace std::chrono_literals;

enum class Fate : std::uint8_t { kKilled, kFrozen };
enum class Caller : std::uint8_t { kWaits, kIsInTheDriver };

Store Join(int rank, const std::string& job, std::chrono::seconds timeout) {
  Store kv =
      Store::Create("device", {.rank = rank, .world_size = 2, .job = job, .timeout = timeout});
  kv.Init("w", kv.Empty({kLarge}));
  return kv;
}

// Rank 1 stops just short of its first round, so rank 0's collective is running and can never end.
void LoseAPeer(Fate fate, Caller caller) {
  alarm(60);
  const std::string job = "lost-peer-" + std::to_string(getpid());
  const pid_t peer = fork();
  ASSERT_GE(peer, 0);
  if (peer == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setenv("FAKE_NVIDIA_SIGNAL", std::to_string(SIGSTOP).c_str(), 1);
    Store kv = Join(1, job, 600s);
    const Tensor tensor = kv.Empty({kLarge});
    kv.PushPull("w", tensor, tensor);
    _exit(1);
  }
  {
    Store kv = Join(0, job, fate == Fate::kFrozen ? 3s : 600s);
    const Tensor tensor = kv.Empty({kLarge});
    Tensor spare = kv.Empty({1});
    const std::size_t collectives = Census().collectives;
    const Handle handle = kv.PushPullAsync({{"w", tensor, tensor}});
    int status = 0;
    waitpid(peer, &status, WUNTRACED);
    ASSERT_TRUE(WIFSTOPPED(status));
    while (Census().collectives == collectives) std::this_thread::sleep_for(1ms);

    std::atomic<bool> struck = false;
    const std::jthread killer([&] {
      std::this_thread::sleep_for(200ms);  // Time for the caller to block.
      struck = true;
      if (fate == Fate::kKilled) kill(peer, SIGKILL);
    });
    if (caller == Caller::kIsInTheDriver) {
      spare = {};  // Freeing waits for the GPU.
      EXPECT_TRUE(struck || fate == Fate::kFrozen) << "the collective did not hold it up";
    }
    ExpectError(fate == Fate::kKilled ? kUnavailable : kDeadlineExceeded, {"rank 1"},
                [&] { handle.Wait(); });
  }
  EXPECT_EQ(Census().objects, 0U);
  kill(peer, SIGKILL);
  waitpid(peer, nullptr, 0);
}

TEST_F(FakeGpus, AKilledRankIsNamed) {
  InAChild([] { LoseAPeer(Fate::kKilled, Caller::kWaits); });
}

TEST_F(FakeGpus, AFrozenRankIsNamed) {
  InAChild([] { LoseAPeer(Fate::kFrozen, Caller::kWaits); });
}

TEST_F(FakeGpus, TheWatchdogFreesAThreadThatAKilledRankHoldsInTheDriver) {
  InAChild([] { LoseAPeer(Fate::kKilled, Caller::kIsInTheDriver); });
}

TEST_F(FakeGpus, TheWatchdogFreesAThreadThatAFrozenRankHoldsInTheDriver) {
  InAChild([] { LoseAPeer(Fate::kFrozen, Caller::kIsInTheDriver); });
}

TEST_F(FakeGpus, ARankKilledInTheSelfCheckIsNamed) {
  InAChild([] {
    alarm(60);
    const std::string job = "lost-in-check-" + std::to_string(getpid());
    const pid_t peer = fork();
    ASSERT_GE(peer, 0);
    if (peer == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      setenv("FAKE_NVIDIA_SIGNAL", std::to_string(SIGKILL).c_str(), 1);
      setenv("FAKE_NVIDIA_SPARED", "1", 1);
      Join(1, job, 600s);
      _exit(1);
    }
    ExpectError(kUnavailable, {"rank 1"}, [&] { Join(0, job, 600s); });
    EXPECT_EQ(Census().objects, 0U);
    waitpid(peer, nullptr, 0);
  });
}

// https://github.com/pytorch/pytorch/issues/84803
TEST_F(FakeGpus, PeerCopiesThatGiveZerosFailCreateOnEveryRank) {
  const auto create = [](const StoreOptions& options) {
    ExpectError(kDataLoss, {"corrupt", "cuda:", "IOMMU", "NCCL_P2P_DISABLE"},
                [&] { Store::Create("device", options); });
    EXPECT_EQ(Census().objects, 0U);
    return Store::Create("local");
  };
  for (const char* const knob : {"FAKE_NVIDIA_MUTE_RANK", "FAKE_NVIDIA_DEAF_RANK"}) {
    InAChildWith({{knob, "1"}}, [&] {
      RunRanks({.name = "", .workers = 2, .processes = true, .create = create},
               [](Worker& w) { w.Sync(); });
      create({});  // One worker with every GPU.
    });
  }
}

TEST_F(FakeGpus, RanksThatShareAGpuGetNcclsReason) {
  const auto create = [](StoreOptions options) {
    options.devices = {"cuda:1"};
    ExpectError(kInternal, {"Duplicate GPU", "a GPU of its own"},
                [&] { Store::Create("device", options); });
    EXPECT_EQ(Census().contexts, 0U);
    return Store::Create("local");
  };
  RunRanks({.name = "", .workers = 2, .processes = true, .create = create},
           [](Worker& w) { w.Sync(); });
}

TEST_F(FakeGpus, NcclMayBeForcedToBlock) {
  InAChildWith({{"NCCL_COMM_BLOCKING", "1"}}, [] {
    RunRanks(OnCuda("device", 2, 2), [](Worker& w) {
      w.Init("w", kLarge);
      EXPECT_TRUE(Same(w.Round("w", 1, kLarge), w.Total(1, kLarge)));
    });
  });
}

}  // namespace
}  // namespace gradkv::conformance
