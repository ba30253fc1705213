// Calls that are ordered by stream, so that the host never waits for them.
#include "gpu_factories.h"
#include "harness.h"

namespace gradkv::conformance {
namespace {

constexpr CallOptions kReduceCall{.training_step = true, .stage = Stage::kReduce};
constexpr CallOptions kApplyCall{
    .training_step = true, .stage = Stage::kApplyHeld, .stream_ordered = true};

void SmallBuckets(StoreOptions& options) { options.memory_limit = 2 << 20; }

// Everything that the caller does to a tensor is queued on its stream too, as a framework's is.
TEST_P(CudaTensors, StepsInStagesNeedNoWaitOnTheHost) {
  OnEachWorker(SmallBuckets, [](Worker& w) {
    constexpr std::int64_t kLength = 70'001;  // Several buckets.
    constexpr int kSteps = 4;
    const SGD rule{.lr = 0.5, .momentum = 0.5};
    w.kv.SetOptimizer(rule);
    Model model(Pattern(1, kLength));
    const Buffer weights = w.Holding(model.weights);
    w.kv.Init({{"w", weights}}, {.holds_average = true, .keeps_value = false});

    const Buffer gradient = w.New({kLength});
    const Buffer junk = w.New({kLength});
    const Buffer edit = w.Holding(Pattern(2, kLength));
    std::vector<Buffer> sources;
    std::vector<Buffer> seen;
    for (int step = 0; step < kSteps; ++step) {
      sources.push_back(w.Gradient(step, kLength));
      seen.push_back(w.New({kLength}));
    }
    const auto on_each_device = [&](const auto& work) {
      for (int device = 0; device < w.factory().devices; ++device) work(device);
    };
    for (int step = 0; step < kSteps; ++step) {
      on_each_device([&](int d) { CopyLate(gradient.view(d), sources[step].view(d)); });
      const Handle reduce = w.kv.PushPullAsync({{"w", gradient}}, kReduceCall);
      on_each_device([&](int d) {
        if (!reduce.ReleaseGradients(gradient.view(d))) reduce.Wait();
        CopyLate(gradient.view(d), junk.view(d));
        if (step == 2) CopyLate(weights.view(d), edit.view(d));
      });
      const Handle apply = w.kv.PushPullAsync({{"w", {}, weights}}, kApplyCall);
      on_each_device([&](int d) {
        step % 2 == 0 ? apply.Order(weights.view(d)) : apply.Order(weights.view(d), 0);
        CopyLate(seen[step].view(d), weights.view(d));
      });
    }
    for (int step = 0; step < kSteps; ++step) {
      if (step == 2) model.weights = Pattern(2, kLength);
      Values average = w.Total(step, kLength);
      for (double& each : average) each /= w.factory().workers;
      model.Step(rule, average);
      EXPECT_TRUE(Near(seen[step].Read(), model.weights)) << "step " << step;
    }
  });
}

}  // namespace
}  // namespace gradkv::conformance
