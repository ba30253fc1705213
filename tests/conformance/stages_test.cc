// What frameworks use: a step in stages, its norm, and a key's state read and written.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <numeric>
#include <thread>

#include "harness.h"
#include "rules.h"

namespace gradkv::conformance {
namespace {

using enum Array;
using enum DType;
using enum ErrorCode;
using enum Stage;

CallOptions At(Stage stage) { return {.training_step = true, .stage = stage}; }

void Reduce(Worker& w, const Key& key, const Tensors& gradient, double carry = 0,
            const Tensors& out = {}) {
  w.kv.PushPull({{key, gradient, out, carry}}, At(kReduce));
}

// Makes a key that can be reduced, and returns what it holds.
Values InitForReduce(Worker& w, const Key& key, std::int64_t length, DType dtype = kFloat32) {
  Values initial = Pattern(1, static_cast<std::size_t>(length));
  w.kv.Init({{key, w.Holding(initial, dtype)}}, {.holds_average = true});
  return initial;
}

Values Read(Worker& w, const Key& key, Array array, std::int64_t length = kLarge) {
  const Tensor out = w.New({length}).view();
  w.kv.Read(key, array, out);
  return Buffer(w.factory(), {out}).Read();
}

double Squares(const Values& v) { return std::inner_product(v.begin(), v.end(), v.begin(), 0.0); }

Values Scaled(Values values, double factor) {
  for (double& value : values) value *= factor;
  return values;
}

Values Average(const Worker& w, int seed, std::int64_t length = kLarge) {
  return Scaled(w.Total(seed, length), 1.0 / w.factory().workers);
}

TEST_P(Conformance, ReduceThenApplyGivesAWholeStepOnTheAverage) {
  OnEachWorker([](Worker& w) {
    int key = 0;
    for (const DType dtype : {kFloat32, kBFloat16}) {
      for (const std::int64_t length : {kSmall, 2 * kLarge}) {
        const Values initial = Pattern(1, static_cast<std::size_t>(length));
        const Buffer whole = w.Holding(initial, dtype);
        const Buffer staged = w.Holding(initial, dtype);
        key += 2;
        w.kv.Init({{key, whole}, {key + 1, staged}}, {.holds_average = true});
        Adam rule{.lr = 0.1, .eps = 1, .rescale_grad = 0.5, .master_weights = true};
        w.kv.SetOptimizer(rule, Only({key + 1}));
        rule.rescale_grad /= w.factory().workers;
        w.kv.SetOptimizer(rule, Only({key}));
        for (const int seed : {1, 2}) {
          const Buffer gradient = w.Gradient(seed, length, dtype);
          w.kv.PushPull(key, gradient, whole, At(kWhole));
          Reduce(w, key + 1, gradient);
          w.kv.PushPull(key + 1, {}, staged, At(kApplyHeld));
        }
        EXPECT_TRUE(Near(staged.Read(), whole.Read(), dtype)) << key;
        EXPECT_FALSE(Same(staged.Read(), initial));
      }
    }
  });
}

TEST_P(Conformance, AReduceChangesNothingAndTheLastOneCounts) {
  OnEachWorker([](Worker& w) {
    Model model(InitForReduce(w, "w", kLarge));
    w.kv.SetOptimizer(Adam{});
    w.kv.SetOptimizer(Adam{.lr = 1.0 + w.rank()});  // Ranks may differ: a reduce takes no rule.
    Reduce(w, "w", w.Gradient(1, kLarge));
    Reduce(w, "w", w.is_last() ? Tensors(w.Holding(Pattern(2, kLarge))) : Tensors());
    EXPECT_TRUE(Same(Read(w, "w", kValue), model.weights));
    EXPECT_TRUE(Same(Read(w, "w", kMomentum), Values(kLarge, 0)));

    // The step starts from the caller's weights, with the rule as it is by then.
    const Adam rule{.lr = 0.1, .eps = 1, .rescale_grad = 0.25};
    w.kv.SetOptimizer(rule);
    model.weights = Pattern(3, kLarge);
    const Buffer weights = w.Holding(model.weights);
    w.kv.PushPull("w", {}, weights, At(kApplyHeld));
    const Values average =
        Scaled(Pattern(2, kLarge), 1.0 * w.sources() / w.factory().workers / w.factory().workers);
    model.Step(rule, average);
    EXPECT_TRUE(Near(weights.Read(), model.weights));
    EXPECT_TRUE(Near(Read(w, "w", kAverage), average));  // A step leaves it there.
  });
}

TEST_P(Conformance, AnyWorkerMayTakeTheAverageWithTheRoundOrReadItAlone) {
  OnEachWorker([](Worker& w) {
    int key = 0;
    for (const DType dtype : {kFloat32, kFloat16}) {
      for (const std::int64_t length : {kSmall, 2 * kLarge}) {
        const Values initial = InitForReduce(w, ++key, length, dtype);
        const Buffer out = w.New({length}, dtype);
        Reduce(w, key, w.Gradient(1, length, dtype), 0, w.is_last() ? Tensors(out) : Tensors());
        if (w.is_last()) {
          EXPECT_TRUE(Near(out.Read(), Average(w, 1, length), dtype)) << key;
        }
        if (w.rank() == 0) {
          EXPECT_TRUE(Near(Read(w, key, kAverage, length), Average(w, 1, length))) << key;
        }
        EXPECT_TRUE(Same(w.Pull(key, length, dtype), initial));
      }
    }
  });
}

TEST_P(Conformance, EachWorkerCarriesItsOwnShareOfTheLastAverage) {
  OnEachWorker([](Worker& w) {
    InitForReduce(w, "w", kLarge);
    Reduce(w, "w", w.Gradient(1, kLarge), 5);  // There is none to carry yet.
    Reduce(w, "w", w.Gradient(2, kLarge), w.is_last() ? 3 : 0);
    Values expected = Average(w, 2);
    const Values carried = Scaled(Average(w, 1), 3.0 / w.factory().workers);
    std::ranges::transform(expected, carried, expected.begin(), std::plus());
    EXPECT_TRUE(Near(Read(w, "w", kAverage), expected));

    Reduce(w, "w", {}, 2);  // With no gradient at all it stays as it is.
    EXPECT_TRUE(Near(Read(w, "w", kAverage), expected));

    Reduce(w, "w", w.Holding(Values(kLarge, NAN)));
    Reduce(w, "w", w.Gradient(3, kLarge));
    EXPECT_TRUE(Near(Read(w, "w", kAverage), Average(w, 3)));
  });
}

// Terms of very different sizes give other bits in any other order.
TEST_P(SeveralWorkers, AReduceAddsByRank) {
  if (!GetParam().rank_order || GetParam().devices > 1) GTEST_SKIP() << "it has another order";
  OnEachWorker([](Worker& w) {
    const auto term = [](int rank, int i) {
      return std::ldexp(1 + (static_cast<float>(i % 13) / 11), (i + 1) * (rank + 3) % 17);
    };
    Values mine;
    Values expected;
    for (int i = 0; i < kLarge; ++i) {
      float sum = 0;
      for (int rank = 0; rank < w.factory().workers; ++rank) sum += term(rank, i);
      mine.push_back(term(w.rank(), i));
      expected.push_back(sum * static_cast<float>(1.0 / w.factory().workers));
    }
    InitForReduce(w, "w", kLarge);
    Reduce(w, "w", w.Holding(mine));
    EXPECT_TRUE(Same(Read(w, "w", kAverage), expected));
  });
}

TEST_P(Conformance, AnAgreedGradientCountsOnce) {
  OnEachWorker([](Worker& w) {
    const SGD rule{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.1};
    w.kv.SetOptimizer(rule);
    for (const std::int64_t length : {kSmall, kLarge}) {
      Model model(w.Init(length, length));
      const Buffer weights = w.Holding(model.weights);
      for (const std::uint64_t seed : {1, 2}) {
        const Values gradient = Pattern(seed, model.weights.size());
        w.kv.PushPull(length, w.Holding(gradient), weights, At(kApplyAgreed));
        w.kv.PushPull(length, {}, weights, At(kApplyAgreed));  // No gradient, so no step.
        model.Step(rule, gradient);
      }
      EXPECT_TRUE(Near(weights.Read(), model.weights));
    }
  });
}

Values NormsOf(const Values& values) {
  Values norms = {0, Squares(values), 0};
  for (const double value : values) {
    norms[0] += std::abs(value);
    norms[2] = std::max(norms[2], std::abs(value));
  }
  return norms;
}

TEST_P(Conformance, TheSharesOfAnAveragesNormsAddUp) {
  OnEachWorker([](Worker& w) {
    const auto total = [&](const std::vector<Key>& keys, std::size_t which) {
      const Norms mine = w.kv.AverageNorms(keys).at(which);
      Norms sum;
      for (const Values& share : w.Gather({mine.magnitudes, mine.squares, mine.largest})) {
        sum.Add({share[0], share[1], share[2]});
      }
      return Values{sum.magnitudes, sum.squares, sum.largest};
    };
    InitForReduce(w, "small", kSmall, kFloat16);
    InitForReduce(w, "large", 4 * kLarge);
    Reduce(w, "small", w.Gradient(1, kSmall, kFloat16));
    Reduce(w, "large", w.Gradient(2, 4 * kLarge));
    EXPECT_TRUE(Near(total({"large", "small"}, 0), NormsOf(Average(w, 2, 4 * kLarge))));
    EXPECT_TRUE(Near(total({"large", "small"}, 1), NormsOf(Average(w, 1, kSmall))));

    Reduce(w, "large", {});  // Nobody carries it.
    EXPECT_TRUE(Same(total({"large"}, 0), {0, 0, 0}));
    Reduce(w, "large", w.Holding(Values(4 * kLarge, 1e30)));
    EXPECT_TRUE(std::isfinite(total({"large"}, 0)[1]));
    for (const double bad : {INFINITY, NAN}) {
      Reduce(w, "small", w.Holding(Values(kSmall, w.is_last() ? bad : 0), kFloat16));
      EXPECT_EQ(std::fpclassify(total({"small"}, 0)[1]), std::fpclassify(bad));
    }
  });
}

TEST_P(Buckets, AnAverageOfSeveralBucketsIsCarriedAndMeasured) {
  const auto limit = [](StoreOptions& options) { options.memory_limit = 1 << 20; };
  OnEachWorker(limit, [](Worker& w) {
    constexpr std::int64_t kLength = 40'001;  // Blocks are of 64 KiB.
    for (const DType dtype : {kFloat32, kBFloat16}) {
      const int key = static_cast<int>(dtype);
      InitForReduce(w, key, kLength, dtype);
      const Buffer out = w.New({kLength}, dtype);
      Reduce(w, key, w.Gradient(1, kLength, dtype));
      Reduce(w, key, w.Gradient(2, kLength, dtype), 1, out);
      Values expected = Average(w, 1, kLength);
      std::ranges::transform(expected, Average(w, 2, kLength), expected.begin(), std::plus());
      const Values held = Read(w, key, kAverage, kLength);
      EXPECT_TRUE(Near(held, expected, dtype));
      EXPECT_TRUE(Near(out.Read(), expected, dtype));
      double squares = 0;
      for (const Values& share : w.Gather({w.kv.AverageNorms({key}).at(0).squares})) {
        squares += share[0];
      }
      EXPECT_TRUE(Near({squares}, {Squares(held)}));
    }
  });
}

TEST_P(EachKind, StagesNeedRoomForAnAverageAndAnAverageInIt) {
  OnEachWorker([](Worker& w) {
    const Buffer weights = w.Holding(InitForReduce(w, "w", kLarge));
    w.Init("plain", kLarge);
    w.kv.SetOptimizer(SGD{});
    ExpectError(kInvalidArgument, {"training_step"},
                [&] { w.kv.PushPull("w", weights, weights, {.stage = kReduce}); });
    ExpectError(kFailedPrecondition, {"\"plain\"", "holds_average"},
                [&] { Reduce(w, "plain", weights); });
    ExpectError(kInvalidArgument, {"only a reduce"},
                [&] { w.kv.Write("w", kAverage, weights.view()); });
    w.Sync();
    ExpectError(kFailedPrecondition, {"\"w\"", "no average"},
                [&] { w.kv.PushPull("w", {}, weights, At(kApplyHeld)); });
  });
}

TEST_P(SeveralWorkers, RanksAtDifferentStagesFailTheStore) {
  if (GetParam().scatters)
    GTEST_SKIP() << "a reduce waits for the host's ranks: that is a deadlock";
  OnEachWorker([](Worker& w) {
    const Buffer weights = w.Holding(InitForReduce(w, "w", kLarge));
    w.kv.SetOptimizer(SGD{});
    w.Sync();
    ExpectError(kFailedPrecondition, {"\"w\"", "different stages"}, [&] {
      w.kv.PushPull("w", w.Gradient(1, kLarge), weights, At(w.is_last() ? kReduce : kWhole));
    });
  });
}

// A backward pass that fails on one rank leaves such a round.
TEST_P(SeveralWorkers, AnOpenReduceHoldsUpNeitherReadsNorClose) {
  if (GetParam().buckets || GetParam().scatters)
    GTEST_SKIP() << "on GPUs a reduce waits to be issued";
  OnEachWorker([](Worker& w) {
    const Values initial = InitForReduce(w, "w", kLarge);
    if (w.is_last()) {
      const Buffer gradient = w.Gradient(1, kLarge);
      const Handle open = w.kv.PushPullAsync({{"w", gradient}}, At(kReduce));
      EXPECT_TRUE(Same(Read(w, "w", kValue), initial));
      w.kv.Close();
      EXPECT_TRUE(open.Done());
    }
    w.Sync();
  });
}

// Otherwise ranks could order it differently against another communicator's collectives.
TEST_P(Buckets, AReduceReturnsOnlyOnceEveryRankHasMadeIt) {
  OnEachWorker([](Worker& w) {
    const auto now = [] {
      return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch());
    };
    InitForReduce(w, "w", kLarge);
    const Buffer gradient = w.Gradient(1, kLarge);
    if (w.is_last()) std::this_thread::sleep_for(std::chrono::milliseconds(30));
    const double called = now().count();
    Handle reduce = w.kv.PushPullAsync({{"w", gradient}}, At(kReduce));
    const double returned = now().count();
    for (const Values& theirs : w.Gather({called})) EXPECT_GE(returned, theirs.front());
    reduce.Wait();
  });
}

TEST_P(Conformance, StateReadsAsThePlainLoopsEvenAfterTheOthersHaveClosed) {
  OnEachWorker([](Worker& w) {
    w.Init("adagrad", kLarge);
    w.Init("adam", kLarge, kBFloat16);
    const Adam adam{
        .lr = 0.1, .beta1 = 0.5, .beta2 = 0.75, .amsgrad = true, .master_weights = true};
    w.kv.SetOptimizer(AdaGrad{.initial_accumulator_value = 2}, Only({"adagrad"}));
    w.kv.SetOptimizer(adam, Only({"adam"}));
    Model model(w.Pull("adam", kLarge, kBFloat16));
    w.kv.Push("adam", w.Gradient(1, kLarge, kBFloat16));
    const Values sum = w.Total(1, kLarge);
    model.Step(adam, sum);
    Values squares = sum;
    for (double& x : squares) x *= x / 4;
    const auto check = [&] {
      EXPECT_TRUE(Same(Read(w, "adagrad", kSquares), Values(kLarge, 2)));
      EXPECT_TRUE(Near(Read(w, "adam", kMomentum), Scaled(sum, 0.5)));
      EXPECT_TRUE(Near(Read(w, "adam", kSquares), squares));
      EXPECT_TRUE(Near(Read(w, "adam", kExtra), squares));
      EXPECT_TRUE(Near(Read(w, "adam", kMaster), model.weights));
    };
    if (w.rank() == 0) check();
    if (!w.is_last()) w.kv.Close();
    w.Sync();
    if (w.is_last()) check();
  });
}

TEST_P(EachKind, AKeyGoesOnFromTheStateThatRankZeroWrites) {
  OnEachWorker([](Worker& w) {
    constexpr std::int64_t kLength = 4001;
    int key = 0;
    for (const Optimizer& rule : EachRule()) {
      key += 2;
      Model model(w.Init(key, kLength));
      w.Init(key + 1, kLength);
      w.kv.SetOptimizer(rule, Only({key, key + 1}));
      for (const int seed : {1, 2}) w.Round(key, seed, kLength);
      for (const Array array : {kValue, kSquares, kMomentum, kExtra}) {
        const Buffer saved = w.Holding(Scaled(Read(w, key, array, kLength), w.rank() + 1));
        w.kv.Write(key + 1, array, w.rank() < 2 ? Tensors(saved.view()) : Tensors(), 2);
      }
      for (const int seed : {1, 2, 3}) model.Step(rule, w.Total(seed, kLength));
      EXPECT_TRUE(Near(w.Round(key + 1, 3, kLength), model.weights)) << key;
    }
  });
}

TEST_P(SeveralWorkers, NoRankReadsStateFromBeforeAReset) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    for (int round = 0; round < 10; ++round) {
      w.kv.SetOptimizer(Adam{}, {.reset = true});
      EXPECT_TRUE(Same(Read(w, "w", kMomentum), Values(kLarge, 0))) << round;
      w.Round("w", round, kLarge);
    }
  });
}

TEST_P(EachKind, AKeyOfIntegersHasNoStateToRead) {
  OnEachWorker([](Worker& w) {
    w.kv.Init("n", Shape{kSmall}, kInt32, Constant{});
    EXPECT_THROW(Read(w, "n", kMomentum, kSmall), Error);
    w.kv.Barrier();
  });
}

TEST_P(EachKind, AWrittenValueReplacesAStaleMasterCopy) {
  OnEachWorker([](Worker& w) {
    constexpr std::int64_t kLength = 4 * kLarge;
    const SGD rule{.lr = 0.01, .master_weights = true};
    w.Init("w", kLength, kBFloat16);
    w.kv.SetOptimizer(rule);
    w.Round("w", 1, kLength, kBFloat16);
    Model model(Values(kLength, 8));
    w.kv.Write("w", kValue, w.Holding(model.weights, kBFloat16).view());
    model.Step(rule, w.Total(2, kLength));
    EXPECT_TRUE(Near(w.Round("w", 2, kLength, kBFloat16), model.weights, kBFloat16));
  });
}

TEST_P(EachKind, AllGatherGivesEveryRanksMessageInOrder) {
  OnEachWorker([](Worker& w) {
    std::vector<std::string> messages(static_cast<std::size_t>(w.factory().workers));
    for (std::size_t rank = 0; rank < messages.size(); ++rank) {
      messages[rank].assign(rank == 1 ? 300000 : rank, static_cast<char>(rank - 1));
    }
    EXPECT_TRUE(w.kv.AllGather("notes", messages[w.rank()]) == messages);
  });
}

}  // namespace
}  // namespace gradkv::conformance
