// Calls that all ranks make together, and what happens when they disagree.
#include <chrono>
#include <random>
#include <thread>

#include "harness.h"

namespace gradkv::conformance {
namespace {

using enum DType;
using enum ErrorCode;
using namespace std::chrono_literals;

Bytes Noise(int seed, std::size_t count) {
  std::mt19937 random(static_cast<unsigned>(seed));
  Bytes bytes(count);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

Buffer NoiseOf(const Worker& w, int seed, std::int64_t length, DType dtype) {
  Buffer buffer = w.New({length}, dtype);
  const Bytes noise = Noise(seed, buffer.view().bytes());
  for (int device = 0; device < w.factory().devices; ++device) buffer.Write(device, noise);
  return buffer;
}

// The last rank is the odd one out.
void ExpectDisagreement(const Worker& w, std::vector<std::string> phrases,
                        const std::function<void()>& call,
                        std::source_location where = std::source_location::current()) {
  phrases.push_back(RankName(0));
  phrases.push_back(RankName(w.last_rank()));
  ExpectError(kFailedPrecondition, phrases, call, where);
}

TEST_P(Conformance, AStoreKnowsItsRankAndItsWorkers) {
  OnEachWorker([](Worker& w) {
    EXPECT_EQ(w.kv.rank(), w.rank());
    EXPECT_EQ(w.kv.num_workers(), w.factory().workers);
  });
}

TEST_P(Conformance, TwoStoresOfOneJobDoNotMeet) {
  OnEachWorker([](Worker& w) {
    Store second = w.factory().create(w.options());
    w.Init("w", kLarge);
    const Buffer buffer = w.Gradient(2, kSmall);
    second.Init("w", buffer);
    w.kv.Push("w", w.Gradient(1, kLarge));
    second.PushPull("w", buffer, buffer);
    EXPECT_TRUE(Same(buffer.Read(), w.Total(2, kSmall)));
    EXPECT_TRUE(Same(w.Pull("w", kLarge), w.Total(1, kLarge)));
  });
}

TEST_P(Conformance, EmptyMemoryOfAnotherStoreIsOrdinaryMemory) {
  OnEachWorker([](Worker& w) {
    Store second = w.factory().create(w.options());
    const Buffer buffer = w.Empty({kLarge});
    w.WriteGradient(buffer, 1);
    second.Init("w", buffer);
    second.PushPull("w", buffer, buffer);
    EXPECT_TRUE(Same(buffer.Read(), w.Total(1, kLarge)));
  });
}

TEST_P(Conformance, ThousandsOfKeysGoInOneCall) {
  OnEachWorker([](Worker& w) {
    constexpr std::int64_t kKeys = 5000;
    const Buffer flat = w.Gradient(1, 3 * kKeys);
    std::vector<Entry> values;
    std::vector<Entry> exchanges;
    for (std::int64_t key = 0; key < kKeys; ++key) {
      const std::string name = "encoder.layers." + std::to_string(key) + ".attention.bias";
      const Buffer slice = flat.Slice(3 * key, {3});
      values.push_back({name, slice});
      exchanges.push_back({name, slice, slice});
    }
    w.kv.Init(values);
    w.kv.PushPull(exchanges);
    EXPECT_TRUE(Same(flat.Read(), w.Total(1, 3 * kKeys)));
  });
}

TEST_P(Conformance, BroadcastCopiesTheBitsOfRankZeroInAnyDtype) {
  OnEachWorker([](Worker& w) {
    for (const DType dtype : {kFloat32, kFloat16, kBFloat16, kFloat64, kInt8, kUInt16, kInt64,
                              kBool, kComplex64, kComplex128}) {
      for (const std::int64_t length : {std::int64_t{0}, std::int64_t{1}, kLarge}) {
        const Buffer value = NoiseOf(w, w.rank(), length, dtype);
        const Buffer out = w.New({length}, dtype);
        const std::size_t bytes = out.view().bytes();
        w.kv.Broadcast("stats", value, out);
        EXPECT_TRUE(out.ReadBytes() == Noise(0, bytes)) << DTypeName(dtype) << " " << length;
        EXPECT_TRUE(value.ReadBytes() == Noise(w.rank(), bytes));
      }
    }
  });
}

TEST_P(Conformance, BroadcastTakesManyTensorsInPlace) {
  OnEachWorker([](Worker& w) {
    constexpr std::int64_t kBytes = (5 << 20) + 3;
    const Buffer a = NoiseOf(w, w.rank(), 3, kUInt8);
    const Buffer b = NoiseOf(w, w.rank() + 100, kBytes, kUInt8);
    const Buffer c = NoiseOf(w, w.rank() + 200, 5, kInt64);
    w.kv.Broadcast({{"a", a, a}, {"b", b, b}, {"c", c, c}});
    EXPECT_TRUE(a.ReadBytes() == Noise(0, 3));
    EXPECT_TRUE(b.ReadBytes() == Noise(100, kBytes));
    EXPECT_TRUE(c.ReadBytes() == Noise(200, 40));
  });
}

TEST_P(Conformance, BroadcastNeitherMakesNorChangesAKey) {
  OnEachWorker([](Worker& w) {
    const Values initial = w.Init("w", kSmall);
    const Buffer buffer = w.Holding({1, 2, 3});
    w.kv.Broadcast({{"w", buffer, w.New({3})}, {"label", buffer, w.New({3})}});
    EXPECT_TRUE(Same(w.Pull("w", kSmall), initial));
    ExpectError(kNotFound, {"\"label\""}, [&] { w.kv.Pull("label", buffer); });
  });
}

TEST_P(SeveralWorkers, NobodyLeavesABarrierBeforeEveryoneHasEntered) {
  OnEachWorker([](Worker& w) {
    const auto now = [] {
      return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
          .count();
    };
    for (int late = 0; late <= w.last_rank(); ++late) {
      if (w.rank() == late) std::this_thread::sleep_for(20ms);  // Time for a bad barrier to leak.
      const double entered = now();
      w.kv.Barrier();
      const double left = now();
      for (const Values& theirs : w.Gather({entered})) EXPECT_LE(theirs[0], left);
    }
  });
}

TEST_P(SeveralWorkers, CollectiveCallsPassAnOpenRound) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    if (w.rank() == 0) w.kv.Push("w", w.Gradient(1, kLarge));
    w.kv.Barrier();
    w.Init("other", kLarge);
    if (w.rank() != 0) w.kv.Push("w", w.Gradient(1, kLarge));
    EXPECT_TRUE(Same(w.Pull("w", kLarge), w.Total(1, kLarge)));
  });
}

TEST_P(SeveralWorkers, RanksThatDisagreeInInitAreNamedAndMakeNoKey) {
  OnEachWorker([](Worker& w) {
    const bool odd = w.is_last();
    const Buffer usual = w.New({2, 3});
    ExpectDisagreement(w, {"\"w\"", "float32[2,3]", "float32[3,2]"},
                       [&] { w.kv.Init("w", odd ? w.New({3, 2}) : usual); });
    ExpectDisagreement(w, {"float32[2,3]", "int32[2,3]"},
                       [&] { w.kv.Init("w", odd ? w.New({2, 3}, kInt32) : usual); });
    ExpectDisagreement(w, {"\"w\"", "\"v\""}, [&] { w.kv.Init(odd ? "v" : "w", usual); });
    ExpectDisagreement(w, {"\"extra\""}, [&] {
      std::vector<Entry> entries = {{"w", usual}};
      if (odd) entries.push_back({"extra", usual});
      w.kv.Init(entries);
    });
    for (const char* key : {"w", "v", "extra"}) {
      ExpectError(kNotFound, {}, [&] { w.kv.Pull(key, usual); });
    }
    w.Init("w", kLarge);
    EXPECT_TRUE(Same(w.Round("w", 1, kLarge), w.Total(1, kLarge)));
  });
}

TEST_P(SeveralWorkers, RanksThatDisagreeOnARuleAreNamedAndChooseNone) {
  OnEachWorker([](Worker& w) {
    const bool odd = w.is_last();
    w.Init("a", kSmall);
    w.Init("b", kSmall);
    ExpectDisagreement(w, {"Adam", "SGD"},
                       [&] { w.kv.SetOptimizer(odd ? Optimizer(Adam{}) : Optimizer(SGD{})); });
    ExpectDisagreement(w, {"\"a\"", "\"b\""},
                       [&] { w.kv.SetOptimizer(SGD{}, Only({odd ? "b" : "a"})); });
    ExpectDisagreement(w, {"master_weights"},
                       [&] { w.kv.SetOptimizer(SGD{.master_weights = odd}); });
    w.Init("later", kSmall);
    for (const char* key : {"a", "b", "later"}) {
      EXPECT_TRUE(Same(w.Round(key, 1, kSmall), w.Total(1, kSmall))) << key;
    }
  });
}

TEST_P(SeveralWorkers, ChoosingARuleNeedsEqualPushCounts) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kSmall);
    if (w.is_last()) w.kv.Push("w", w.Gradient(1, kSmall));
    ExpectDisagreement(w, {"\"w\""}, [&] { w.kv.SetOptimizer(SGD{}); });
    if (!w.is_last()) w.kv.Push("w", w.Gradient(1, kSmall));
    EXPECT_TRUE(Same(w.Pull("w", kSmall), w.Total(1, kSmall)));
  });
}

TEST_P(SeveralWorkers, RanksThatDisagreeInBroadcastAreNamedAndGetNothing) {
  OnEachWorker([](Worker& w) {
    const Values mine(w.is_last() ? 3 : 2, w.rank());
    const Buffer buffer = w.Holding(mine);
    ExpectDisagreement(w, {"float32[2]", "float32[3]"},
                       [&] { w.kv.Broadcast("stats", buffer, buffer); });
    const Buffer pair = buffer.Slice(0, {2});
    ExpectDisagreement(w, {"\"a\"", "\"b\""},
                       [&] { w.kv.Broadcast(w.is_last() ? "b" : "a", pair, pair); });
    EXPECT_TRUE(Same(buffer.Read(), mine));
    w.kv.Broadcast("stats", pair, pair);
    EXPECT_TRUE(Same(pair.Read(), {0, 0}));
  });
}

TEST_P(SeveralWorkers, RanksInDifferentCollectiveCallsAreNamed) {
  OnEachWorker([](Worker& w) {
    ExpectDisagreement(w, {"barrier", "init"}, [&] {
      if (w.is_last()) {
        w.kv.Barrier();
      } else {
        w.Init("w", kSmall);
      }
    });
    w.Init("w", kSmall);
    EXPECT_TRUE(Same(w.Round("w", 1, kSmall), w.Total(1, kSmall)));
  });
}

}  // namespace
}  // namespace gradkv::conformance
