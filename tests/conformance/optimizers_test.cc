// The update rules, how they are chosen, and the state that they keep.
#include <cmath>
#include <limits>

#include "harness.h"
#include "rules.h"

namespace gradkv::conformance {
namespace {

using enum DType;
using enum ErrorCode;

// A key beside its model.
class Tracked {
 public:
  Tracked(Worker& w, const Key& key, std::int64_t length, DType dtype = kFloat32)
      : model(w.Init(key, length, dtype)), w_(&w), key_(key), length_(length), dtype_(dtype) {}

  // Runs one round, which should follow `rule`.
  testing::AssertionResult Follows(const Optimizer& rule) {
    ++round_;
    model.Step(rule, w_->Total(round_, length_));
    const Values actual = w_->Round(key_, round_, length_, dtype_);
    testing::AssertionResult result = Near(actual, model.weights, dtype_);
    // With no master copy, the next round starts from the rounded weights.
    if (dtype_ != kFloat32 && !HasMaster(rule)) model.weights = actual;
    return result << " in round " << round_ << " of " << key_.name();
  }

  Model model;

 private:
  Worker* w_;
  Key key_;
  std::int64_t length_;
  DType dtype_;
  int round_ = 0;
};

void ExpectRulesMatch(Worker& w, const std::vector<Optimizer>& rules, DType dtype,
                      const std::vector<std::int64_t>& lengths, int rounds) {
  for (std::size_t i = 0; i < rules.size(); ++i) {
    for (const std::int64_t length : lengths) {
      const std::string name = "rule " + std::to_string(i) + ", " + std::string(DTypeName(dtype)) +
                               "[" + std::to_string(length) + "]";
      Tracked key(w, name, length, dtype);
      w.kv.SetOptimizer(rules[i], Only({name}));
      for (int round = 0; round < rounds; ++round) EXPECT_TRUE(key.Follows(rules[i]));
    }
  }
}

TEST_P(Conformance, EveryRuleAndOptionMatchesThePlainLoop) {
  OnEachWorker(
      [](Worker& w) { ExpectRulesMatch(w, EveryOption(), kFloat32, {kSmall, kLarge}, 4); });
}

TEST_P(Conformance, StateLinesUpWithWeightsAtEveryEdgeLength) {
  OnEachWorker([](Worker& w) {
    const RMSProp most_state{.momentum = 0.5, .centered = true, .master_weights = true};
    for (const DType dtype : {kFloat32, kBFloat16}) {
      ExpectRulesMatch(w, {most_state}, dtype, EdgeLengths(dtype), 2);
    }
  });
}

TEST_P(Conformance, SixteenBitKeysAreUpdatedInFloat32AndRoundedOnce) {
  OnEachWorker([](Worker& w) {
    for (const DType dtype : {kFloat16, kBFloat16})
      ExpectRulesMatch(w, EachRule(), dtype, {1001}, 4);
  });
}

TEST_P(Conformance, MasterWeightsFollowTheUnroundedPath) {
  OnEachWorker([](Worker& w) {
    for (const DType dtype : {kFloat16, kBFloat16, kFloat32}) {
      ExpectRulesMatch(w, EachRule(/*master=*/true), dtype, {1001}, 4);
    }
  });
}

TEST_P(Conformance, OnlyMasterWeightsAccumulateUpdatesTooSmallToRepresent) {
  OnEachWorker([](Worker& w) {
    for (const DType dtype : {kFloat16, kBFloat16}) {
      for (const bool master : {false, true}) {
        for (const bool training_step : {false, true}) {
          const std::string key = std::string(DTypeName(dtype)) + (master ? " master" : "") +
                                  (training_step ? " training" : "");
          const double step = Spacing(1.5, dtype);
          const Buffer weights = w.Holding(Values(kSmall, 1.5), dtype);
          const Buffer ones = w.Holding(Values(kSmall, 1), dtype);
          w.kv.Init(key, weights);
          w.kv.SetOptimizer(SGD{.lr = step / 4 / w.sources(), .master_weights = master},
                            Only({key}));
          for (int round = 0; round < 8; ++round) {
            w.kv.PushPull(key, ones, weights, {.training_step = training_step});
          }
          EXPECT_TRUE(Same(weights.Read(), Values(kSmall, master ? 1.5 - (2 * step) : 1.5))) << key;
        }
      }
    }
  });
}

TEST_P(Conformance, TheSumIsRescaledThenClipped) {
  OnEachWorker([](Worker& w) {
    const Buffer weights = w.Holding({0, 0, 0, 0});
    w.kv.Init("w", weights);
    w.kv.SetOptimizer(SGD{.lr = 1, .rescale_grad = 0.25 / w.sources(), .clip_gradient = 1});
    w.kv.PushPull("w", w.Holding({2, -2, 8, -8}), weights);
    EXPECT_TRUE(Near(weights.Read(), {-0.5, 0.5, -1, 1}));
  });
}

TEST_P(Conformance, NanAndInfSpoilTheirOwnElementsAndNoOthers) {
  OnEachWorker([](Worker& w) {
    constexpr double kInf = std::numeric_limits<double>::infinity();
    constexpr std::int64_t kLength = 67;  // The last three are in the tail of any vector width.
    Values odd(kLength, 0);
    odd[1] = odd[64] = std::nan("");
    odd[2] = odd[65] = kInf;
    odd[3] = odd[66] = -kInf;
    int key = 0;
    for (const DType dtype : {kFloat32, kFloat16, kBFloat16}) {
      for (const double clip : {kNoClip, 1.0}) {
        for (const Optimizer& rule : EachRule(/*master=*/true, clip)) {
          Tracked tracked(w, ++key, kLength, dtype);
          w.kv.SetOptimizer(rule, Only({key}));
          w.kv.Push(key, w.Holding(w.is_last() ? odd : Values(kLength, 0), dtype));
          tracked.model.Step(rule, odd);
          EXPECT_TRUE(Near(w.Pull(key, kLength, dtype), tracked.model.weights, dtype)) << key;
          EXPECT_TRUE(tracked.Follows(rule));
        }
      }
    }
  });
}

TEST_P(Conformance, EveryRankGetsTheSameBitsFromARule) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    const Buffer out = w.rank() == 0 ? w.Empty({kLarge}) : w.New({kLarge});
    for (const Optimizer& rule : EachRule()) {
      w.kv.SetOptimizer(rule, {.reset = true});
      w.kv.PushPull("w", w.Gradient(1, kLarge), out);
      w.ExpectRanksAgree(out);
    }
  });
}

// https://github.com/apache/mxnet/issues/15919
TEST_P(Conformance, NewHyperparametersKeepTheState) {
  OnEachWorker([](Worker& w) {
    Tracked key(w, "w", kLarge);
    for (const Adam& rule : {Adam{.lr = 0.1}, Adam{.lr = 0}, Adam{.lr = 0.3, .beta1 = 0.5}}) {
      w.kv.SetOptimizer(rule);
      EXPECT_TRUE(key.Follows(rule));
    }
  });
}

TEST_P(Conformance, MomentumMayBeTurnedOnLater) {
  OnEachWorker([](Worker& w) {
    Tracked key(w, "w", kLarge);
    for (const double momentum : {0.0, 0.0, 0.9, 0.9}) {
      const SGD rule{.lr = 0.1, .momentum = momentum, .dampening = 0.5};
      w.kv.SetOptimizer(rule);
      EXPECT_TRUE(key.Follows(rule));
    }
  });
}

TEST_P(Conformance, HyperparametersTravelWithEachPushAndNeedNoOtherRank) {
  OnEachWorker([](Worker& w) {
    Model model(w.Init("w", kLarge));
    w.kv.SetOptimizer(SGD{});
    if (w.rank() != 0) w.Sync();  // Rank 0 makes all its changes before another makes any.
    for (int round = 1; round <= 3; ++round) {
      const SGD rule{.lr = 0.25 * round};
      w.kv.SetOptimizer(rule);
      w.kv.Push("w", w.Gradient(round, kLarge));
      model.Step(rule, w.Total(round, kLarge));
    }
    w.kv.SetOptimizer(SGD{.lr = 100});
    if (w.rank() == 0) w.Sync();
    EXPECT_TRUE(Same(w.Pull("w", kLarge), model.weights));
  });
}

TEST_P(Conformance, ResetDropsStateAndStepCountsButNotWeights) {
  OnEachWorker([](Worker& w) {
    Tracked key(w, "w", kLarge);
    for (const Optimizer& rule : EachRule()) {
      for (int repeat = 0; repeat < 2; ++repeat) {
        w.kv.SetOptimizer(rule, {.reset = true});
        key.model.Reset();
        EXPECT_TRUE(key.Follows(rule));
        EXPECT_TRUE(key.Follows(rule));
      }
    }
  });
}

TEST_P(Conformance, PushesMadeBeforeAResetUseTheOldRule) {
  OnEachWorker([](Worker& w) {
    Tracked key(w, "w", kLarge);
    w.kv.SetOptimizer(Adam{.lr = 0.1});
    for (int seed = 10; seed < 13; ++seed) {
      w.kv.Push("w", w.Gradient(seed, kLarge));
      key.model.Step(Adam{.lr = 0.1}, w.Total(seed, kLarge));
    }
    w.kv.SetOptimizer(AdaGrad{}, {.reset = true});
    key.model.Reset();
    EXPECT_TRUE(key.Follows(AdaGrad{}));
  });
}

TEST_P(Conformance, ResettingOneKeyLeavesTheOthersAlone) {
  OnEachWorker([](Worker& w) {
    const Adam rule{.lr = 0.1};
    Tracked a(w, "a", kSmall);
    Tracked b(w, "b", kSmall);
    w.kv.SetOptimizer(rule);
    EXPECT_TRUE(a.Follows(rule));
    EXPECT_TRUE(b.Follows(rule));
    w.kv.SetOptimizer(rule, Only({"a"}, /*reset=*/true));
    a.model.Reset();
    EXPECT_TRUE(a.Follows(rule));
    EXPECT_TRUE(b.Follows(rule));
  });
}

TEST_P(Conformance, KeysInOneCallKeepTheirOwnRulesAndStepCounts) {
  OnEachWorker([](Worker& w) {
    const std::vector<Optimizer> rules = {Adam{.lr = 0.1}, Adam{.lr = 0.1}, Adam{.lr = 0.3},
                                          AdaGrad{.lr_decay = 1}, Sum{}};
    std::vector<Model> models;
    std::vector<Buffer> buffers;
    for (std::size_t key = 0; key < rules.size(); ++key) {
      models.emplace_back(w.Init(key, kSmall));
      buffers.push_back(w.New({kSmall}));
      w.kv.SetOptimizer(rules[key], Only({key}));
    }
    for (int round = 0; round < 4; ++round) {
      std::vector<Entry> entries;
      for (std::size_t key = round < 2 ? 1 : 0; key < rules.size(); ++key) {
        w.WriteGradient(buffers[key], round);
        entries.push_back({key, buffers[key], buffers[key]});
        models[key].Step(rules[key], w.Total(round, kSmall));
      }
      w.kv.PushPull(entries);
    }
    for (std::size_t key = 0; key < rules.size(); ++key) {
      EXPECT_TRUE(Near(buffers[key].Read(), models[key].weights)) << key;
    }
  });
}

TEST_P(Conformance, ARuleWithoutKeysCoversLaterKeys) {
  OnEachWorker([](Worker& w) {
    w.kv.SetOptimizer(RMSProp{.lr = 0.5});
    w.kv.SetOptimizer(RMSProp{.lr = 0.1});
    Tracked key(w, "late", kLarge);
    EXPECT_TRUE(key.Follows(RMSProp{.lr = 0.1}));
    EXPECT_TRUE(key.Follows(RMSProp{.lr = 0.1}));
  });
}

TEST_P(Conformance, AKeyWithNoOptimizerNeedsSumOnceAnotherHasOne) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kSmall);
    Tracked loss(w, "loss", kSmall);
    w.kv.SetOptimizer(SGD{}, Only({"w"}));
    ExpectError(kFailedPrecondition, {"\"loss\"", "Sum"}, [&] { w.Round("loss", 9, kSmall); });
    EXPECT_TRUE(Same(w.Pull("loss", kSmall), loss.model.weights));
    w.kv.SetOptimizer(Sum{}, Only({"loss"}));
    EXPECT_TRUE(loss.Follows(Sum{}));
  });
}

TEST_P(Conformance, ARuleWithoutKeysSkipsFloat64) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kSmall);
    Tracked count(w, "count", kSmall, kFloat64);
    w.kv.SetOptimizer(SGD{});
    ExpectError(kFailedPrecondition, {"\"count\"", "Sum"},
                [&] { w.Round("count", 9, kSmall, kFloat64); });
    w.kv.SetOptimizer(Sum{}, Only({"count"}));
    EXPECT_TRUE(count.Follows(Sum{}));
  });
}

TEST_P(Conformance, AKeyGivenSumByNameKeepsIt) {
  OnEachWorker([](Worker& w) {
    Tracked weights(w, "w", kSmall);
    Tracked loss(w, "loss", kSmall);
    w.kv.SetOptimizer(Sum{}, Only({"loss"}));
    for (const Optimizer& rule : EachRule()) {
      w.kv.SetOptimizer(rule, {.reset = rule.index() != EachRule().front().index()});
      weights.model.Reset();
      EXPECT_TRUE(weights.Follows(rule));
      EXPECT_TRUE(loss.Follows(Sum{}));
    }
  });
}

TEST_P(Conformance, SumReplacesAnInheritedRuleUntilTheKeyIsPushed) {
  OnEachWorker([](Worker& w) {
    w.kv.SetOptimizer(Adam{});
    Tracked fresh(w, "fresh", kSmall);
    Tracked used(w, "used", kSmall);
    EXPECT_TRUE(used.Follows(Adam{}));
    w.kv.SetOptimizer(Sum{}, Only({"fresh"}));
    EXPECT_TRUE(fresh.Follows(Sum{}));
    ExpectError(kFailedPrecondition, {"\"used\"", "reset"},
                [&] { w.kv.SetOptimizer(Sum{}, Only({"used"})); });
    EXPECT_TRUE(used.Follows(Adam{}));
    w.kv.SetOptimizer(Sum{}, Only({"used"}, /*reset=*/true));
    EXPECT_TRUE(used.Follows(Sum{}));
  });
}

TEST_P(Conformance, ATrainingStepStartsFromTheCallersWeights) {
  OnEachWorker([](Worker& w) {
    int key = 0;
    for (const DType dtype : {kFloat32, kBFloat16}) {
      for (const bool master : {false, true}) {
        for (const Buffer& weights : {w.New({2 * kLarge}, dtype), w.Empty({2 * kLarge}, dtype)}) {
          if (w.factory().offloads && weights.view().device != w.New({1}).view().device) continue;
          const AdamW rule{.lr = 0.1, .weight_decay = 0.5, .master_weights = master};
          Model model(w.Init(++key, 2 * kLarge, dtype));
          w.kv.SetOptimizer(rule, Only({key}));
          for (int round = 0; round < 2; ++round) {
            // Far from the last result, so that no element can pass for an unedited one.
            model.weights = Pattern(7, 2 * kLarge);
            for (double& x : model.weights) x += round == 0 ? 10 : -10;
            weights.Write(model.weights);
            w.kv.PushPull(key, w.Gradient(round, 2 * kLarge, dtype), weights,
                          {.training_step = true});
            model.Step(rule, w.Total(round, 2 * kLarge));
            EXPECT_TRUE(Near(weights.Read(), model.weights, dtype)) << key;
          }
          EXPECT_TRUE(Same(w.Pull(key, 2 * kLarge, dtype), weights.Read())) << key;
        }
      }
    }
  });
}

// https://github.com/pytorch/pytorch/issues/28294
TEST_P(Conformance, ATrainingStepCountsAnAbsentGradientAsZero) {
  OnEachWorker([](Worker& w) {
    Model model(w.Init("w", kLarge));
    w.kv.SetOptimizer(SGD{.lr = 1});
    const Buffer weights = w.Holding(model.weights);
    Values sum = Pattern(1, kLarge);
    const Buffer gradient = w.Holding(sum);
    for (double& x : sum) x *= w.factory().devices;
    for (int giver = 0; giver <= w.last_rank(); ++giver) {
      w.kv.PushPull("w", w.rank() == giver ? Tensors(gradient) : Tensors(), weights,
                    {.training_step = true});
      model.Step(SGD{.lr = 1}, sum);
      EXPECT_TRUE(Same(weights.Read(), model.weights));
    }
  });
}

// https://github.com/pytorch/pytorch/issues/28294
TEST_P(Conformance, ATrainingStepLeavesAKeyThatNobodyUsedAsItIs) {
  OnEachWorker([](Worker& w) {
    int key = 0;
    for (const Optimizer& rule : EachRule()) {
      Model model(w.Init(++key, kLarge));
      w.kv.SetOptimizer(rule, Only({key}));
      const Buffer weights = w.Holding(model.weights);
      for (int round = 0; round < 2; ++round) {
        const Values before = weights.Read();
        w.kv.PushPull(key, Tensors(), weights, {.training_step = true});
        EXPECT_TRUE(Same(weights.Read(), before)) << key;
        // A decayed state or an advanced step count would show here.
        w.kv.PushPull(key, w.Gradient(round, kLarge), weights, {.training_step = true});
        model.Step(rule, w.Total(round, kLarge));
        EXPECT_TRUE(Near(weights.Read(), model.weights)) << key;
      }
    }
  });
}

}  // namespace
}  // namespace gradkv::conformance
