// How much the store holds, and where.
#include <algorithm>
#include <numeric>

#include "harness.h"

namespace gradkv::conformance {
namespace {

using enum DType;
using enum ErrorCode;

using Field = std::size_t MemoryUsage::*;

constexpr std::int64_t kMillion = 1'000'000;

// `field` in each of this worker's places.
Values Own(const Worker& w, Field field) {
  const std::vector<MemoryUsage> memory = w.kv.Memory();
  Values bytes;
  for (const std::string& place : w.factory().places(w.rank())) {
    const auto usage = std::ranges::find(memory, place, &MemoryUsage::place);
    EXPECT_TRUE(usage != memory.end()) << "nothing is reported for " << place;
    if (usage != memory.end()) bytes.push_back(static_cast<double>((*usage).*field));
  }
  return bytes;
}

// Collective, so that no rank changes what another is still reading.
std::vector<MemoryUsage> OnServers(Worker& w) {
  w.Sync();
  std::vector<MemoryUsage> memory = w.factory().server_memory(w.options());
  w.Sync();
  return memory;
}

// Collective. `field` in this worker's places, then on each server.
Values OwnAndServed(Worker& w, Field field) {
  Values bytes = Own(w, field);
  for (const MemoryUsage& usage : OnServers(w)) bytes.push_back(static_cast<double>(usage.*field));
  return bytes;
}

// Collective. Weights or state, in each place where the job keeps shards.
Values Everyones(Worker& w, Field field) {
  Values bytes;
  if (w.factory().servers > 0) {
    for (const MemoryUsage& usage : w.kv.Memory()) EXPECT_EQ(usage.*field, 0U) << usage.place;
    for (const MemoryUsage& usage : OnServers(w))
      bytes.push_back(static_cast<double>(usage.*field));
    return bytes;
  }
  for (const Values& theirs : w.Gather(Own(w, field))) {
    bytes.insert(bytes.end(), theirs.begin(), theirs.end());
  }
  return bytes;
}

double Total(const Values& bytes) { return std::accumulate(bytes.begin(), bytes.end(), 0.0); }

// Padding may add 2%.
void ExpectHeldInAll(Worker& w, Field field, double expected) {
  const double held = Total(Everyones(w, field));
  EXPECT_GE(held, expected);
  EXPECT_LE(held, expected * 1.02);
}

void ExpectEven(Worker& w, Field field) {
  const auto [least, most] = std::ranges::minmax(Everyones(w, field));
  EXPECT_GT(least, 0);
  EXPECT_LE(most, least * 1.02);
}

// A limit of 1 MiB on the last rank alone, which must be enough to stop all of them.
void LimitTheLastRank(StoreOptions& options) {
  if (options.rank == options.world_size.value_or(1) - 1) options.memory_limit = 1 << 20;
}

// What the tests of a limit put in each place. It fits with one tensor of state, and not with
// three.
constexpr std::int64_t kFittingBytes = 300 << 10;

// The same limit on the last owner of shards. A server also needs room for the gradients of each
// source, which is a rank or a host.
Configure LimitTheLastOwner(const Factory& factory) {
  if (factory.servers == 0) return LimitTheLastRank;
  const int sources = (factory.workers + factory.per_host - 1) / factory.per_host;
  const std::size_t limit = (1 << 20) + (sources * kFittingBytes);
  if (factory.hosted) {
    return [limit, last_host = (sources - 1) * factory.per_host](StoreOptions& options) {
      if (options.rank == last_host) options.memory_limit = limit;
    };
  }
  const std::vector<std::string> servers = factory.start_servers(limit);
  return [servers](StoreOptions& options) { options.servers = servers; };
}

// What an error must name when that limit is in the way.
std::vector<std::string> TheLimit(const Worker& w) {
  if (w.factory().servers == 0 || w.factory().hosted) return {"memory_limit"};
  return {"--memory-limit", w.options().servers.back()};
}

std::int64_t Owners(const Worker& w) {
  if (w.factory().servers > 0) return w.factory().servers;
  return w.factory().workers * std::ssize(w.factory().places(w.rank()));
}

// The length of a float32 key that puts `bytes` in each place.
std::int64_t LengthToFill(const Worker& w, std::int64_t bytes) { return bytes / 4 * Owners(w); }

TEST_P(Conformance, WorkersHoldOneCopyOfTheStateThatARuleNeeds) {
  OnEachWorker([](Worker& w) {
    constexpr std::int64_t kLength = 200'000;
    const std::vector<std::pair<Optimizer, double>> tensors_of_state = {
        {Adam{.amsgrad = true}, 3},
        {SGD{}, 0},
        {SGD{.momentum = 0.9}, 1},
        {RMSProp{}, 1},
        {RMSProp{.momentum = 0.9, .centered = true}, 3},
        {AdamW{.master_weights = true}, 2},
        {AdaGrad{}, 1}};
    w.Init("w", kLength);
    for (const auto& [rule, count] : tensors_of_state) {
      w.kv.SetOptimizer(rule, {.reset = true});
      w.Round("w", 1, kLength);
      ExpectHeldInAll(w, &MemoryUsage::optimizer_state, 4 * count * kLength);
      ExpectHeldInAll(w, &MemoryUsage::weights, 4 * kLength);
    }
  });
}

TEST_P(Conformance, MasterWeightsCostFourBytesAnElement) {
  OnEachWorker([](Worker& w) {
    constexpr std::int64_t kLength = 200'000;
    w.Init("w", kLength, kBFloat16);
    for (const bool master : {false, true, false}) {
      w.kv.SetOptimizer(RMSProp{.master_weights = master}, {.reset = true});
      w.Round("w", 1, kLength, kBFloat16);
      ExpectHeldInAll(w, &MemoryUsage::weights, (master ? 6.0 : 2.0) * kLength);
      ExpectHeldInAll(w, &MemoryUsage::optimizer_state, 4 * kLength);
    }
  });
}

// https://github.com/apache/mxnet/issues/8861
TEST_P(Conformance, OneHugeKeyAmongSmallOnesIsSpreadEvenly) {
  OnEachWorker([](Worker& w) {
    w.kv.SetOptimizer(RMSProp{});
    for (int key = 0; key < 20; ++key) {
      const std::int64_t length = key == 7 ? LengthToFill(w, 600'000) : 100 * (key + 1);
      w.Init(key, length);
      w.Round(key, 1, length);
    }
    ExpectEven(w, &MemoryUsage::weights);
    ExpectEven(w, &MemoryUsage::optimizer_state);
  });
}

TEST_P(Conformance, SmallKeysAreSpreadByBytes) {
  OnEachWorker([](Worker& w) {
    // Taking turns would give all the bigger ones to the first owner.
    const std::int64_t owners = Owners(w);
    const Buffer bigger = w.New({2048});
    const Buffer smaller = w.New({64});
    std::vector<Entry> entries;
    for (std::int64_t key = 0; key < 50 * owners * owners; ++key) {
      entries.push_back({key, (key % owners == 0 ? bigger : smaller).view()});
    }
    w.kv.Init(entries);
    ExpectEven(w, &MemoryUsage::weights);
  });
}

TEST_P(Conformance, TheReportAddsUp) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    w.kv.SetOptimizer(Adam{});
    const Buffer buffer = w.Empty({kLarge});
    w.Round("w", 1, kLarge);
    std::vector<std::string> places = w.factory().places(w.rank());
    if (w.factory().servers > 0) places.clear();
    std::vector<MemoryUsage> memory = w.kv.Memory();
    for (const MemoryUsage& usage : OnServers(w))
      places.push_back(memory.emplace_back(usage).place);
    for (const MemoryUsage& usage : memory) {
      EXPECT_EQ(usage.total, usage.weights + usage.gradients + usage.optimizer_state +
                                 usage.staging + usage.cached);
      EXPECT_GE(usage.peak, usage.total);
      EXPECT_EQ(usage.weights > 0, std::ranges::count(places, usage.place) > 0) << usage.place;
    }
  });
}

TEST_P(Conformance, EmptyTensorsCountUntilTheyAreDropped) {
  OnEachWorker([](Worker& w) {
    const double bytes = 4.0 * kMillion * w.factory().devices;
    {
      const Buffer buffer = w.Empty({kMillion});
      EXPECT_NEAR(Total(Own(w, &MemoryUsage::gradients)), bytes, 0.01 * bytes);
    }
    EXPECT_EQ(Total(Own(w, &MemoryUsage::gradients)), 0);
    const Values peak = Own(w, &MemoryUsage::peak);
    EXPECT_GE(Total(peak), bytes);
    const Buffer again = w.Empty({kMillion});
    EXPECT_TRUE(Same(Own(w, &MemoryUsage::peak), peak));
  });
}

TEST_P(Conformance, SteadyStepsAllocateNothing) {
  enum class Way : std::uint8_t { kEmptyMemory, kOrdinaryMemory, kPushThenPull };
  for (const Way way : {Way::kEmptyMemory, Way::kOrdinaryMemory, Way::kPushThenPull}) {
    OnEachWorker([way](Worker& w) {
      std::vector<Buffer> buffers;
      std::vector<Entry> entries;
      for (const std::int64_t length : {kSmall, kLarge, 10 * kLarge, std::int64_t{1000}}) {
        w.Init(length, length);
        const Buffer& buffer =
            buffers.emplace_back(way == Way::kEmptyMemory ? w.Empty({length}) : w.New({length}));
        w.WriteGradient(buffer, 1);
        entries.push_back({length, buffer, buffer});
      }
      const auto steps = [&](int count) {
        for (int step = 0; step < count; ++step) {
          w.kv.SetOptimizer(Adam{.lr = 0.1 / (step + 1)});
          if (way == Way::kPushThenPull) {
            w.kv.Push(entries);
            w.kv.Pull(entries);
          } else {
            w.kv.PushPull(entries);
          }
        }
      };
      steps(3);
      const Values total = OwnAndServed(w, &MemoryUsage::total);
      const Values peak = OwnAndServed(w, &MemoryUsage::peak);
      steps(10);
      SCOPED_TRACE("way " + std::to_string(static_cast<int>(way)));
      EXPECT_TRUE(Same(OwnAndServed(w, &MemoryUsage::total), total));
      EXPECT_TRUE(Same(OwnAndServed(w, &MemoryUsage::peak), peak));
    });
  }
}

TEST_P(Conformance, ResetPeakStartsAgainFromTheTotal) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    w.Empty({kLarge * 10});
    const Values total = Own(w, &MemoryUsage::total);
    EXPECT_GE(Total(Own(w, &MemoryUsage::peak)), Total(total) + (4 * kLarge));
    w.kv.ResetPeak();
    EXPECT_TRUE(Same(Own(w, &MemoryUsage::peak), total));
  });
}

TEST_P(Conformance, TrimFreesWhatIsCachedAndNothingElse) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    w.Round("w", 1, kLarge);
    const auto everywhere = [&](Field field) {
      double bytes = 0;
      for (const MemoryUsage& usage : w.kv.Memory()) bytes += static_cast<double>(usage.*field);
      return bytes;
    };
    const double total = everywhere(&MemoryUsage::total);
    const double cached = everywhere(&MemoryUsage::cached);
    const auto freed = static_cast<double>(w.kv.Trim());
    EXPECT_LE(freed, cached);
    EXPECT_EQ(freed > 0, cached > 0);
    EXPECT_EQ(everywhere(&MemoryUsage::total), total - freed);
    w.Sync();  // Another rank's pull would take a block here.
    EXPECT_TRUE(Same(w.Pull("w", kLarge), w.Total(1, kLarge)));
    EXPECT_TRUE(Same(w.Round("w", 2, kLarge), w.Total(2, kLarge)));
  });
}

TEST_P(Conformance, InitPastTheMemoryLimitIsRefusedOnEveryRank) {
  OnEachWorker(LimitTheLastOwner(GetParam()), [](Worker& w) {
    w.Init("w", kLarge);
    const Values before = OwnAndServed(w, &MemoryUsage::weights);
    ExpectError(kResourceExhausted, TheLimit(w), [&] {
      w.kv.Init({{"fits", w.New({kLarge})}, {"huge", w.New({LengthToFill(w, 2 << 20)})}});
    });
    EXPECT_TRUE(Same(OwnAndServed(w, &MemoryUsage::weights), before));
    ExpectError(kNotFound, {}, [&] { w.kv.Pull("fits"); });
    w.Init("huge", kSmall);
    EXPECT_TRUE(Same(w.Round("huge", 1, kSmall), w.Total(1, kSmall)));
    EXPECT_TRUE(Same(w.Round("w", 2, kLarge), w.Total(2, kLarge)));
  });
}

TEST_P(Conformance, ARulePastTheMemoryLimitIsRefusedAndTheOldStateKept) {
  OnEachWorker(LimitTheLastOwner(GetParam()), [](Worker& w) {
    const SGD rule{.lr = 1, .momentum = 0.5};
    Model model(w.Init("w", kSmall));
    w.Init("big", LengthToFill(w, kFittingBytes));
    w.kv.SetOptimizer(rule);
    w.Round("w", 1, kSmall);
    model.Step(rule, w.Total(1, kSmall));
    const Values before = OwnAndServed(w, &MemoryUsage::optimizer_state);
    ExpectError(kResourceExhausted, TheLimit(w),
                [&] { w.kv.SetOptimizer(Adam{.amsgrad = true}, {.reset = true}); });
    EXPECT_TRUE(Same(OwnAndServed(w, &MemoryUsage::optimizer_state), before));
    model.Step(rule, w.Total(2, kSmall));
    EXPECT_TRUE(Same(w.Round("w", 2, kSmall), model.weights));
  });
}

TEST_P(Conformance, EmptyPastTheMemoryLimitIsRefused) {
  OnEachWorker(LimitTheLastRank, [](Worker& w) {
    w.Init("w", kLarge);
    if (w.is_last()) {
      const Values before = Own(w, &MemoryUsage::peak);
      ExpectError(kResourceExhausted, {"memory_limit"}, [&] { w.kv.Empty({kMillion}); });
      EXPECT_TRUE(Same(Own(w, &MemoryUsage::peak), before));
      // Each fits only if the memory of those before it is given back.
      for (const std::int64_t length : {150'000, 170'000, 190'000}) w.kv.Empty({length});
    }
    EXPECT_TRUE(Same(w.Round("w", 1, kLarge), w.Total(1, kLarge)));
  });
}

}  // namespace
}  // namespace gradkv::conformance
