// What only GPUs bring: the caller's streams, tensors in two kinds of memory, and buckets.
#include <bit>

#include "gpu_factories.h"
#include "harness.h"

namespace gradkv::conformance {
namespace {

using enum DType;

Tensors On(std::size_t stream, const Buffer& buffer) {
  Tensors tensors = buffer;
  for (TensorView& tensor : tensors) tensor.stream = std::bit_cast<void*>(stream);
  return tensors;
}

void CopyLate(const Tensors& to, const Tensors& from) {
  for (std::size_t i = 0; i < to.size(); ++i) conformance::CopyLate(to[i], from[i]);
}

TEST_P(CudaTensors, ARoundWaitsForGradientsThatAreStillBeingMade) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    int seed = 0;
    for (const std::size_t stream : kDefaultStreams) {
      for (const bool async : {false, true}) {
        const Buffer source = w.Gradient(++seed, kLarge);
        const Buffer gradient = w.New({kLarge});
        const Buffer out = w.New({kLarge});
        CopyLate(On(stream, gradient), source);
        const std::vector<Entry> entries = {{"w", On(stream, gradient), out}};
        async ? w.kv.PushPullAsync(entries).Wait() : w.kv.PushPull(entries);
        EXPECT_TRUE(Same(out.Read(), w.Total(seed, kLarge))) << "stream " << stream;
      }
    }
  });
}

TEST_P(CudaTensors, AnOutIsNotWrittenWhileItIsStillBeingRead) {
  OnEachWorker([](Worker& w) {
    Values value = w.Init("w", kLarge);
    int seed = 0;
    for (const std::size_t stream : kDefaultStreams) {
      for (const bool pushes : {false, true}) {
        const Buffer gradient = w.Gradient(++seed, kLarge);
        const Buffer out = w.Holding(Values(kLarge, 99));
        const Buffer reader = w.New({kLarge});
        CopyLate(On(stream, reader), out);
        pushes ? w.kv.PushPull("w", gradient, On(stream, out)) : w.kv.Pull("w", On(stream, out));
        if (pushes) value = w.Total(seed, kLarge);
        for (const TensorView& tensor : On(stream, reader)) AwaitStreamOf(tensor);
        EXPECT_TRUE(Same(reader.Read(), Values(kLarge, 99))) << "stream " << stream;
        EXPECT_TRUE(Same(out.Read(), value));
      }
    }
  });
}

TEST_P(CudaTensors, APushTakesItsPlaceInTheStream) {
  OnEachWorker([](Worker& w) {
    w.Init("w", kLarge);
    int seed = 0;
    for (const std::size_t stream : kDefaultStreams) {
      const Buffer source = w.Gradient(++seed, kLarge);
      const Buffer gradient = w.New({kLarge});
      const Buffer junk = w.New({kLarge});
      const Buffer out = w.New({kLarge});
      CopyLate(On(stream, gradient), source);
      w.kv.Push("w", On(stream, gradient));
      CopyLate(On(stream, gradient), junk);
      w.kv.Pull("w", out);
      EXPECT_TRUE(Same(out.Read(), w.Total(seed, kLarge))) << "stream " << stream;
    }
  });
}

TEST_P(CudaTensors, InitAndBroadcastWaitForTheirValues) {
  OnEachWorker([](Worker& w) {
    for (const std::size_t stream : kDefaultStreams) {
      const Buffer source = w.Holding(Pattern(w.rank(), kLarge));
      const Buffer value = w.New({kLarge});
      const Buffer stats = w.New({kLarge});
      CopyLate(On(stream, value), source);
      w.kv.Init(stream, On(stream, value));
      CopyLate(On(stream, stats), source);
      w.kv.Broadcast("stats", On(stream, stats), On(stream, stats));
      for (const TensorView& tensor : On(stream, stats)) AwaitStreamOf(tensor);
      EXPECT_TRUE(Same(stats.Read(), Pattern(0, kLarge)));
      EXPECT_TRUE(Same(w.Pull(stream, kLarge), Pattern(0, kLarge)));
    }
  });
}

TEST_P(CudaTensors, HostTensorsMixWithGpuTensors) {
  OnEachWorker([](Worker& w) {
    for (const std::int64_t length : {kSmall, kLarge}) {
      std::vector<float> host(length);
      w.kv.Init(length, View(host));
      // One bit for where the last rank's first gradient is, one for the others', one for a copy.
      for (unsigned mix = 0; mix < 8; ++mix) {
        const int seed = static_cast<int>(mix);
        const Buffer gradient = w.Gradient(seed, length);
        const Buffer out = w.New({length});
        std::vector<float> host_out(length);
        Tensors gradients = gradient;
        if ((mix & (w.is_last() ? 1U : 2U)) != 0) {
          w.factory().copy(host.data(), gradients[0].data, gradients[0].bytes());
          gradients[0] = View(host);
        }
        Tensors outs = View(host_out);
        for (const TensorView& each : Tensors(out)) outs.push_back(each);
        if ((mix & 4U) == 0) {
          w.kv.PushPull(length, gradients, outs);
        } else {
          w.kv.Push(length, gradients);
          host.assign(length, 99);
          w.kv.Pull(length, outs);
        }
        EXPECT_TRUE(Same({host_out.begin(), host_out.end()}, w.Total(seed, length))) << mix;
        EXPECT_TRUE(Same(out.Read(), w.Total(seed, length))) << mix;
      }
    }
  });
}

TEST_P(Buckets, KeysOfManyBucketsTrainUnderASmallLimit) {
  static constexpr std::size_t kLimit = 1 << 20;  // Whose blocks are of 64 KiB.
  const auto limit = [](StoreOptions& options) { options.memory_limit = kLimit; };
  OnEachWorker(limit, [](Worker& w) {
    const SGD rule{.lr = 0.5, .momentum = 0.5, .master_weights = true};
    w.kv.SetOptimizer(rule);
    std::vector<Model> models;
    std::vector<Buffer> buffers;
    std::vector<Entry> entries;
    for (int key = 0; key < 12; ++key) {
      const std::int64_t length = key == 4 || key == 5 ? 50'001 : (key * 211) + 1;
      const DType dtype = key % 2 == 0 ? kFloat32 : kBFloat16;
      models.emplace_back(w.Init(key, length, dtype));
      buffers.push_back(w.New({length}, dtype));
      entries.push_back({key, buffers.back(), buffers.back()});
    }
    const auto expect_the_models = [&] {
      for (std::size_t key = 0; key < models.size(); ++key) {
        const DType dtype = buffers[key].view().dtype;
        EXPECT_TRUE(Same(buffers[key].Read(), Rounded(models[key].weights, dtype))) << key;
      }
    };
    for (int round = 0; round < 3; ++round) {
      for (std::size_t key = 0; key < models.size(); ++key) {
        w.WriteGradient(buffers[key], round);
        models[key].Step(rule, w.Total(round, std::ssize(models[key].weights)));
      }
      w.kv.PushPull(entries);
      expect_the_models();
    }
    for (const Buffer& buffer : buffers) w.WriteGradient(buffer, 0);
    w.kv.Pull(entries);
    expect_the_models();
    for (const MemoryUsage& usage : w.kv.Memory()) {
      EXPECT_LE(usage.peak - usage.weights - usage.optimizer_state, kLimit / 4) << usage.place;
    }
  });
}

TEST_P(Buckets, InitMayComeWhileBucketsAreOnTheirWay) {
  const auto limit = [](StoreOptions& options) { options.memory_limit = 1 << 20; };
  OnEachWorker(limit, [](Worker& w) {
    constexpr std::int64_t kLength = 200'000;
    w.Init("w", kLength);
    const Buffer value = w.New({kSmall});
    const Buffer buffer = w.Gradient(1, kLength);
    const Handle handle = w.kv.PushPullAsync({{"w", buffer, buffer}});
    for (int key = 0; key < 30; ++key) w.kv.Init(key, value);
    handle.Wait();
    EXPECT_TRUE(Same(buffer.Read(), w.Total(1, kLength)));
  });
}

}  // namespace
}  // namespace gradkv::conformance
