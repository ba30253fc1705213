// Leaving, deadlock, timeout and interrupt. Deaths need real processes: see tests/faults.
#include <atomic>
#include <chrono>
#include <thread>

#include "gpu_factories.h"
#include "harness.h"

namespace gradkv::conformance {
namespace {

using enum ErrorCode;
using namespace std::chrono_literals;

// Longer than the store takes to call a deadlock.
constexpr auto kLongPause = 1500ms;

// A failed store keeps its first cause, on every rank. Needs a key "w" of kLarge.
void ExpectFailed(Worker& w, ErrorCode code, const std::vector<std::string>& phrases,
                  std::source_location where = std::source_location::current()) {
  // A collective call goes first, because it cannot return before the news has arrived.
  ExpectError(code, phrases, [&] { w.kv.Barrier(); }, where);
  ExpectError(code, phrases, [&] { w.kv.Push("w", w.Gradient(1, kLarge)); }, where);
  ExpectError(code, phrases, [&] { w.Pull("w", kLarge); }, where);
  EXPECT_NO_THROW(w.kv.Close());
}

TEST_P(SeveralWorkers, OthersCanPullAfterAnyRankHasClosed) {
  for (const int leaver : {0, GetParam().workers - 1}) {
    OnEachWorker([leaver](Worker& w) {
      const Values untouched = w.Init("untouched", kLarge);
      w.Init("w", kLarge);
      w.kv.Push("w", w.Gradient(1, kLarge));
      if (w.rank() == leaver) {
        const Store gone = std::move(w.kv);
      }
      w.Sync();
      if (w.rank() == leaver) return;
      EXPECT_TRUE(Same(w.Pull("w", kLarge), w.Total(1, kLarge)));
      EXPECT_TRUE(Same(w.Pull("untouched", kLarge), untouched));
    });
  }
}

TEST_P(Conformance, CloseFinishesQueuedCalls) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    const Buffer buffer = w.Gradient(3, kLarge);
    if (w.rank() != 0) w.Sync();
    w.kv.Push("w", w.Gradient(1, kLarge));
    w.kv.Push("w", w.Gradient(2, kLarge));
    const Handle handle = w.kv.PushPullAsync({{"w", buffer, buffer}});
    if (w.rank() == 0) w.Sync();
    w.kv.Close();
    EXPECT_TRUE(handle.Done());
    EXPECT_TRUE(Same(buffer.Read(), w.Total(3, kLarge)));
  });
}

TEST_P(Conformance, TensorsAndHandlesOutliveTheirStore) {
  OnEachWorker([](Worker& w) {
    const Values initial = w.Init("w", kLarge);
    const Tensor pulled = w.kv.Pull("w");
    const Buffer buffer = w.Empty({kLarge});
    w.WriteGradient(buffer, 1);
    const Handle handle = w.kv.PushPullAsync({{"w", buffer, buffer}});
    {
      const Store gone = std::move(w.kv);
    }
    w.Sync();
    handle.Wait();
    EXPECT_TRUE(Same(buffer.Read(), w.Total(1, kLarge)));
    const auto* first = static_cast<const float*>(pulled.data);
    EXPECT_TRUE(Same(Values(first, first + kLarge), initial));
  });
}

TEST_P(SeveralWorkers, ARoundThatNeedsADepartedRankNamesIt) {
  for (const int leaver : {0, GetParam().workers - 1}) {
    OnEachWorker([leaver](Worker& w) {
      w.Init("w", kLarge);
      w.Round("w", 1, kLarge);
      w.Sync();
      if (w.rank() == leaver) return;
      ExpectError(kAborted, {RankName(leaver), "\"w\""}, [&] { w.Round("w", 2, kLarge); });
      ExpectFailed(w, kAborted, {RankName(leaver)});
    });
  }
}

TEST_P(SeveralWorkers, ABarrierThatNeedsADepartedRankNamesIt) {
  OnEachWorker([](Worker& w) {
    w.Sync();
    if (w.is_last()) return;
    ExpectError(kAborted, {RankName(w.last_rank())}, [&] { w.kv.Barrier(); });
  });
}

TEST_P(SeveralWorkers, CloseReportsAPushThatCouldNotFinish) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    if (!w.is_last()) w.kv.Push("w", w.Gradient(1, kLarge));
    w.Sync();
    if (w.is_last()) return;
    ExpectError(kAborted, {RankName(w.last_rank()), "\"w\""}, [&] { w.kv.Close(); });
    EXPECT_NO_THROW(w.kv.Close());
  });
}

TEST_P(SeveralWorkers, DifferentHyperparametersInOneRoundFailTheStore) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    w.kv.SetOptimizer(SGD{.lr = 0.5});
    w.Sync();
    if (w.is_last()) w.kv.SetOptimizer(SGD{.lr = 0.25});
    const std::vector<std::string> phrases = {"\"w\"", RankName(0), RankName(w.last_rank())};
    ExpectError(kFailedPrecondition, phrases, [&] { w.Round("w", 1, kLarge); });
    ExpectFailed(w, kFailedPrecondition, phrases);
  });
}

TEST_P(SeveralWorkers, ADeadlockNamesWhoWaitsForWhat) {
  OnEachWorker(DisownThreads, [](Worker& w) {
    w.Init("w", kLarge);
    w.Init("other", kSmall);
    const std::vector<std::string> phrases = {"\"w\"", "\"other\"", RankName(0), RankName(1)};
    ExpectError(kAborted, phrases, [&] {
      if (w.rank() == 0) w.Round("w", 1, kLarge);
      if (w.rank() == 1) w.Round("other", 1, kSmall);
      w.kv.Barrier();
    });
    ExpectFailed(w, kAborted, phrases);
  });
}

TEST_P(SeveralWorkers, ASlowRankIsNotADeadlock) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    w.Init("open", kSmall);
    if (w.is_last()) {
      w.kv.Push("open", w.Gradient(2, kSmall));  // It awaits the others too, but is not blocked.
      std::this_thread::sleep_for(kLongPause);
    }
    EXPECT_TRUE(Same(w.Round("w", 1, kLarge), w.Total(1, kLarge)));
    if (!w.is_last()) w.kv.Push("open", w.Gradient(2, kSmall));
  });
}

TEST_P(SeveralWorkers, AThreadWhoseFirstCallIsLateIsNotADeadlock) {
  OnEachWorker([](Worker& w) {
    w.Init(0, kSmall);
    w.Init(1, kSmall);
    const int first = w.is_last() ? 1 : 0;
    const auto exchange = [&w](int key) {
      EXPECT_NO_THROW(EXPECT_TRUE(Same(w.Round(key, key, kSmall), w.Total(key, kSmall))));
    };
    const std::jthread late([&] {
      std::this_thread::sleep_for(kLongPause);
      exchange(1 - first);
    });
    exchange(first);
  });
}

TEST_P(SeveralWorkers, ATimeoutNamesTheKeyTheRoundAndTheMissingRank) {
  const auto impatient = [](StoreOptions& options) {
    // It holds for NCCL's start too, which takes seconds.
    if (options.rank == 0) options.timeout = UsesRealGpus(GetParam()) ? 15s : 1s;
  };
  OnEachWorker(impatient, [](Worker& w) {
    w.Init("w", kLarge);
    w.Round("w", 1, kLarge);
    const std::vector<std::string> phrases = {"\"w\"", "round 2", RankName(w.last_rank())};
    if (!w.is_last()) {
      const auto start = std::chrono::steady_clock::now();
      ExpectError(kDeadlineExceeded, phrases, [&] { w.Round("w", 2, kLarge); });
      if (w.rank() == 0) {
        EXPECT_TRUE(std::chrono::steady_clock::now() - start >= 1s) << "it gave up early";
      }
    }
    w.Sync();
    ExpectFailed(w, kDeadlineExceeded, phrases);
  });
}

TEST_P(SeveralWorkers, AnInterruptFailsEveryRankAndLetsGoOfTheTensors) {
  std::atomic<bool> interrupt = false;
  const auto interruptible = [&](StoreOptions& options) {
    if (options.rank == 0) options.interrupted = [&] { return interrupt.load(); };
  };
  OnEachWorker(interruptible, [&](Worker& w) {
    w.Init("w", kLarge);
    w.Sync();
    const Buffer buffer = w.Empty({kLarge});
    w.WriteGradient(buffer, 1);
    if (!w.is_last()) {
      const Handle handle = w.kv.PushPullAsync({{"w", buffer, buffer}});
      interrupt = true;
      ExpectError(kCancelled, {}, [&] { handle.Wait(); });
      EXPECT_TRUE(handle.Done());
      ExpectError(kCancelled, {}, [&] { handle.Wait(); });
    }
    buffer.Write(Values(kLarge, 99));
    w.Sync();
    // This push would complete the round, if the store still held the others' tensors.
    if (w.is_last()) ExpectError(kCancelled, {RankName(0)}, [&] { w.Round("w", 1, kLarge); });
    ExpectFailed(w, kCancelled, {});
    w.Sync();
    EXPECT_TRUE(Same(buffer.Read(), Values(kLarge, 99)));
  });
}

}  // namespace
}  // namespace gradkv::conformance
