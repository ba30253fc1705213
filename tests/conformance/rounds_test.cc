// Which round a push joins and a pull sees, whatever the order and timing of the calls.
#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>
#include <thread>

#include "harness.h"

namespace gradkv::conformance {
namespace {

using namespace std::chrono_literals;

// Exact on these tests' values, and sensitive to the order of rounds.
constexpr SGD kHalving{.lr = 1, .weight_decay = 0.5};

std::int64_t LengthOf(int key) { return key % 3 == 0 ? kLarge + key : kSmall + key; }

TEST_P(Conformance, WorkersMayPushKeysInAnyOrderAndGrouping) {
  OnEachWorker([](Worker& w) {
    std::vector<int> keys(12);
    std::iota(keys.begin(), keys.end(), 0);
    for (const int key : keys) w.Init(key, LengthOf(key));
    std::mt19937 random(static_cast<unsigned>(w.rank()));
    for (int round = 0; round < 4; ++round) {
      std::ranges::shuffle(keys, random);
      std::vector<Buffer> buffers;
      std::vector<Entry> together;
      for (const int key : keys) {
        const Buffer& buffer = buffers.emplace_back(w.Gradient(key + round, LengthOf(key)));
        if (random() % 2 == 0) {
          w.kv.Push(key, buffer);
        } else {
          together.push_back({key, buffer, buffer});
        }
      }
      w.kv.PushPull(together);
      for (const int key : keys) {
        EXPECT_TRUE(Same(w.Pull(key, LengthOf(key)), w.Total(key + round, LengthOf(key))));
      }
    }
  });
}

TEST_P(SeveralWorkers, PullNeedsNoOtherRank) {
  OnEachWorker([](Worker& w) {
    Values expected = w.Init("w", kLarge);
    for (int puller = 0; puller <= w.last_rank(); ++puller) {
      if (w.rank() == puller) {
        EXPECT_TRUE(Same(w.Pull("w", kLarge), expected));
        EXPECT_TRUE(Same(w.Pull("w", kLarge), expected));
      }
      w.Sync();
      w.kv.Push("w", w.Gradient(puller, kLarge));
      expected = w.Total(puller, kLarge);
    }
  });
}

TEST_P(SeveralWorkers, PullIgnoresRoundsThatOnlyOthersHavePushed) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    w.kv.Push("w", w.Gradient(1, kLarge));
    if (!w.is_last()) w.kv.Push("w", w.Gradient(2, kLarge));
    w.Sync();
    if (w.is_last()) {
      EXPECT_TRUE(Same(w.Pull("w", kLarge), w.Total(1, kLarge)));
      w.kv.Push("w", w.Gradient(2, kLarge));
    }
    EXPECT_TRUE(Same(w.Pull("w", kLarge), w.Total(2, kLarge)));
  });
}

TEST_P(Conformance, SeveralPushesBeforeAPullAreAppliedInOrder) {
  OnEachWorker([](Worker& w) {
    Model model(w.Init("w", kLarge));
    w.kv.SetOptimizer(kHalving);
    if (w.rank() != 0) w.Sync();  // Rank 0 runs all the way ahead.
    for (int round = 0; round < 6; ++round) {
      w.kv.Push("w", w.Gradient(round, kLarge));
      model.Step(kHalving, w.Total(round, kLarge));
    }
    if (w.rank() == 0) w.Sync();
    EXPECT_TRUE(Same(w.Pull("w", kLarge), model.weights));
  });
}

TEST_P(Conformance, PushCopiesEvenFromEmptyMemory) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    int seed = 0;
    for (const Buffer& gradient : {w.New({kLarge}), w.Empty({kLarge})}) {
      w.WriteGradient(gradient, ++seed);
      if (w.rank() != 0) w.Sync();  // The round cannot close before rank 0 has scribbled.
      w.kv.Push("w", gradient);
      gradient.Write(Values(kLarge, 99));
      if (w.rank() == 0) w.Sync();
      EXPECT_TRUE(Same(w.Pull("w", kLarge), w.Total(seed, kLarge)));
    }
  });
}

TEST_P(SeveralWorkers, AHandleIsDoneOnlyOnceEveryRankHasPushed) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    const Buffer buffer = w.Gradient(1, kLarge);
    if (w.is_last()) w.Sync();
    const Handle handle = w.kv.PushPullAsync({{"w", buffer, buffer}});
    if (!w.is_last()) {
      EXPECT_FALSE(handle.Done());
      w.Sync();
    }
    handle.Wait();
    EXPECT_TRUE(handle.Done());
    handle.Wait();
    EXPECT_TRUE(Same(buffer.Read(), w.Total(1, kLarge)));
  });
}

TEST_P(Conformance, AnAsyncCallFinishesWhileNobodyWaits) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    const Buffer buffer = w.Gradient(1, kLarge);
    const Handle handle = w.kv.PushPullAsync({{"w", buffer, buffer}});
    const auto deadline = std::chrono::steady_clock::now() + 30s;
    while (!handle.Done() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(1ms);
    }
    EXPECT_TRUE(Same(buffer.Read(), w.Total(1, kLarge)));
  });
}

TEST_P(SeveralWorkers, AnAsyncCallServesOtherRanksWhileItsCallerIsElsewhere) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    const Buffer buffer = w.Gradient(1, kLarge);
    const Handle handle = w.kv.PushPullAsync({{"w", buffer, buffer}});
    if (w.rank() == 0) handle.Wait();
    w.Sync();
    handle.Wait();
    EXPECT_TRUE(Same(buffer.Read(), w.Total(1, kLarge)));
  });
}

TEST_P(Conformance, DroppingAHandleDoesNotCancelItsCall) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    const Buffer buffer = w.Gradient(1, kLarge);
    if (w.rank() != 0) w.Sync();
    static_cast<void>(w.kv.PushPullAsync({{"w", buffer, buffer}}));
    if (w.rank() == 0) w.Sync();
    EXPECT_TRUE(Same(w.Pull("w", kLarge), w.Total(1, kLarge)));
    EXPECT_TRUE(Same(buffer.Read(), w.Total(1, kLarge)));
  });
}

TEST_P(Conformance, QueuedCallsEachGetTheirOwnRoundWhateverTheirPriority) {
  OnEachWorker([](Worker& w) {
    std::vector<Model> models = {Model(w.Init(0, kLarge)), Model(w.Init(1, kLarge))};
    w.kv.SetOptimizer(kHalving);
    std::vector<Buffer> buffers;
    std::vector<Handle> handles;
    std::vector<Values> expected;
    if (w.rank() != 0) w.Sync();
    for (int call = 0; call < 10; ++call) {
      const auto key = static_cast<std::size_t>(call % 2);
      const Buffer& buffer =
          buffers.emplace_back(call % 3 == 0 ? w.Empty({kLarge}) : w.New({kLarge}));
      w.WriteGradient(buffer, call);
      handles.push_back(
          w.kv.PushPullAsync({{key, buffer, buffer}}, {.priority = w.rank() == 0 ? call : -call}));
      models[key].Step(kHalving, w.Total(call, kLarge));
      expected.push_back(models[key].weights);
    }
    if (w.rank() == 0) w.Sync();
    for (std::size_t call = handles.size(); call-- > 0;) {
      handles[call].Wait();
      EXPECT_TRUE(Same(buffers[call].Read(), expected[call])) << "call " << call;
    }
  });
}

TEST_P(SeveralWorkers, AnOpenRoundDoesNotHoldUpOtherKeys) {
  OnEachWorker([](Worker& w) {
    w.Init("slow", kLarge);
    w.Init("fast", kLarge);
    if (w.rank() == 0) w.kv.Push("slow", w.Gradient(1, kLarge), {.priority = 10});
    EXPECT_TRUE(Same(w.Round("fast", 2, kLarge), w.Total(2, kLarge)));
    if (w.rank() != 0) w.kv.Push("slow", w.Gradient(1, kLarge));
    EXPECT_TRUE(Same(w.Pull("slow", kLarge), w.Total(1, kLarge)));
  });
}

TEST_P(Conformance, ThreadsMayShareAStore) {
  OnEachWorker([](Worker& w) {
    constexpr int kThreads = 4;
    for (int key = 0; key < kThreads; ++key) w.Init(key, LengthOf(key));
    const auto exchange = [&w](int key) {
      const std::int64_t length = LengthOf(key);
      for (int round = 0; round < 20; ++round) {
        const Buffer buffer = round % 2 == 0 ? w.Empty({length}) : w.New({length});
        w.WriteGradient(buffer, round);
        if (round % 3 == 0) {
          w.kv.Push(key, buffer);
          w.kv.Pull(key, buffer);
        } else {
          w.kv.PushPull(key, buffer, buffer);
        }
        EXPECT_TRUE(Same(buffer.Read(), w.Total(round, length)));
      }
    };
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int key = 0; key < kThreads; ++key) {
      threads.emplace_back([&, key] { EXPECT_NO_THROW(exchange(key)); });
    }
    for (int key = kThreads; key < 2 * kThreads; ++key) w.Init(key, LengthOf(key));
  });
}

TEST_P(Conformance, ThreadsPushingOneKeyLoseNoRound) {
  OnEachWorker([](Worker& w) {
    w.kv.Init("w", w.Holding(Values(kLarge, 0)));
    w.kv.SetOptimizer(SGD{.lr = 1});
    const Buffer ones = w.Holding(Values(kLarge, 1));
    const auto push = [&] {
      for (int round = 0; round < 25; ++round) EXPECT_NO_THROW(w.kv.Push("w", ones));
    };
    {
      const std::jthread other(push);
      push();
    }
    EXPECT_TRUE(Same(w.Pull("w", kLarge), Values(kLarge, -50.0 * w.sources())));
  });
}

}  // namespace
}  // namespace gradkv::conformance
