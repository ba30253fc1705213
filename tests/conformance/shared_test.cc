// Keys whose value is the workers' own weights.
#include "harness.h"

namespace gradkv::conformance {
namespace {

Buffer InitShared(Worker& w, const Key& key, const Values& values) {
  return {w.factory(), w.kv.InitShared({{key, w.Holding(values)}})};
}

TEST_P(Conformance, ASharedValueIsAnOutLikeAnyOther) {
  if (GetParam().devices > 1) GTEST_SKIP() << "a Buffer has a tensor for each device";
  OnEachWorker([](Worker& w) {
    const SGD rule{.lr = 0.5, .momentum = 0.5};
    w.kv.SetOptimizer(rule);
    for (const std::int64_t length : {kSmall, 2 * kLarge}) {
      const auto size = static_cast<std::size_t>(length);
      Model model(Pattern(1, size));
      const Buffer shared = InitShared(w, length, Pattern(1 + w.rank(), size));
      EXPECT_TRUE(Same(shared.Read(), model.weights));
      for (int round = 0; round < 8; ++round) {
        if (round % 3 == w.rank()) shared.Slice(length / 2, {2}).Write({7, 7});
        const Buffer gradient = w.Gradient(round, length);
        if (round == 5 && w.is_last()) {
          w.kv.Push(length, gradient);
          w.kv.Pull(length, shared);
        } else {
          w.kv.PushPull(length, gradient, shared);
        }
        model.Step(rule, w.Total(round, length));
        EXPECT_TRUE(Near(shared.Read(), model.weights)) << length << " " << round;
        EXPECT_TRUE(Same(w.Pull(length, length), shared.Read()));
      }
    }
  });
}

TEST_P(Conformance, AKeyWithNoValueTrainsTheCallersWeightsAndRefusesAllElse) {
  OnEachWorker([](Worker& w) {
    const Adam rule{.lr = 0.1, .eps = 1};
    w.kv.SetOptimizer(rule);
    Model model(Pattern(1, kLarge));
    const Buffer weights = w.Holding(model.weights);
    w.kv.Init({{"w", weights}}, {.keeps_value = false});
    if (w.factory().workers == 1 || w.factory().buckets) {  // Host weights travel through one.
      EXPECT_EQ(w.kv.Memory().back().weights, 0);
    }
    for (const int seed : {1, 2}) {
      w.kv.PushPull("w", w.Gradient(seed, kLarge), weights, {.training_step = true});
      model.Step(rule, w.Total(seed, kLarge));
    }
    EXPECT_TRUE(Near(weights.Read(), model.weights));
    if (w.factory().servers > 0) {  // They keep one all the same.
      EXPECT_TRUE(Near(w.Pull("w", kLarge), model.weights));
      return;
    }
    ExpectError(ErrorCode::kFailedPrecondition, {"\"w\"", "keeps no value"},
                [&] { w.kv.Pull("w"); });
    ExpectError(ErrorCode::kFailedPrecondition, {"\"w\"", "keeps no value"},
                [&] { w.kv.Push("w", weights); });
    w.kv.Barrier();
  });
}

}  // namespace
}  // namespace gradkv::conformance
