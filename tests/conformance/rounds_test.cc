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

// All ranks draw the same rounds and rule changes. Each draws its own way of making the calls.
class RandomCalls {
 public:
  RandomCalls(Worker& w, unsigned seed)
      : w_(&w), shared_(seed), own_((seed * 100) + 1 + static_cast<unsigned>(w.rank())) {}

  void Step() {
    const auto choice = shared_() % 10;
    if (keys_.empty() || (choice == 0 && keys_.size() < 8)) {
      const int key = static_cast<int>(keys_.size());
      keys_.push_back({key, Model(w_->Init(key, LengthOf(key))), Sum{}});
      ChooseRule(keys_.back());
    } else if (choice == 1) {
      ChooseRule(keys_[shared_() % keys_.size()]);
    } else if (choice == 2) {
      ChangeRate(keys_[shared_() % keys_.size()]);
    } else if (choice == 3) {
      w_->kv.Barrier();
    } else {
      PushSomeKeys();
    }
    if (own_() % 3 == 0) Check(keys_[own_() % keys_.size()]);
    if (own_() % 4 == 0) Collect();
  }

  void Finish() {
    Collect();
    for (const Known& known : keys_) Check(known);
  }

 private:
  struct Known {
    int key;
    Model model;
    Optimizer rule;
  };
  struct Result {
    Buffer out;
    Values expected;
  };

  void ChooseRule(Known& known) {
    const std::vector<Optimizer> rules = {Sum{}, SGD{.lr = 0.01, .momentum = 0.5}, Adam{.lr = 0.1}};
    known.rule = rules[shared_() % rules.size()];
    known.model.Reset();
    w_->kv.SetOptimizer(known.rule, Only({known.key}, /*reset=*/true));
  }

  void ChangeRate(Known& known) {
    const double lr = static_cast<double>(shared_() % 10) / 100;
    if (auto* sgd = std::get_if<SGD>(&known.rule)) sgd->lr = lr;
    if (auto* adam = std::get_if<Adam>(&known.rule)) adam->lr = lr;
    w_->kv.SetOptimizer(known.rule, Only({known.key}));
  }

  Buffer AnyMemory(std::int64_t length) {
    return own_() % 2 == 0 ? w_->New({length}) : w_->Empty({length});
  }

  // The one call that blocks comes last, so that no choice of calls can deadlock.
  void PushSomeKeys() {
    ++seed_;
    std::vector<Known*> chosen;
    for (Known& known : keys_) {
      if (shared_() % 2 == 0) chosen.push_back(&known);
    }
    std::ranges::shuffle(chosen, own_);
    std::vector<Entry> blocking;
    for (Known* known : chosen) {
      const std::int64_t length = LengthOf(known->key);
      known->model.Step(known->rule, w_->Total(seed_, length));
      const Buffer gradient = AnyMemory(length);
      w_->WriteGradient(gradient, seed_);
      const CallOptions options{.priority = static_cast<int>(own_() % 5)};
      const auto way = own_() % 3;
      if (way == 0) {
        w_->kv.Push(known->key, gradient, options);
        continue;
      }
      const Buffer out = own_() % 2 == 0 ? gradient : AnyMemory(length);
      lent_.push_back(gradient);
      results_.push_back({out, known->model.weights});
      if (way == 1) {
        handles_.push_back(w_->kv.PushPullAsync({{known->key, gradient, out}}, options));
      } else {
        blocking.push_back({known->key, gradient, out});
      }
    }
    w_->kv.PushPull(blocking);
  }

  void Check(const Known& known) {
    EXPECT_TRUE(Near(w_->Pull(known.key, LengthOf(known.key)), known.model.weights)) << known.key;
  }

  void Collect() {
    for (const Handle& handle : handles_) handle.Wait();
    for (const Result& result : results_) EXPECT_TRUE(Near(result.out.Read(), result.expected));
    handles_.clear();
    results_.clear();
    lent_.clear();
  }

  Worker* w_;
  std::mt19937 shared_;
  std::mt19937 own_;
  int seed_ = 0;
  std::vector<Known> keys_;
  std::vector<Handle> handles_;
  std::vector<Buffer> lent_;
  std::vector<Result> results_;
};

TEST_P(Conformance, ARandomSequenceOfCallsMatchesThePlainModel) {
  for (unsigned seed = 1; seed <= 3; ++seed) {
    OnEachWorker([seed](Worker& w) {
      SCOPED_TRACE("seed " + std::to_string(seed));
      RandomCalls calls(w, seed);
      for (int step = 0; step < 120; ++step) calls.Step();
      calls.Finish();
    });
  }
}

}  // namespace
}  // namespace gradkv::conformance
