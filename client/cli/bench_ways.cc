#include "client/cli/bench_ways.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <exception>
#include <functional>
#include <limits>
#include <random>
#include <span>
#include <utility>

#include "common/core/error.h"
#include "common/core/tensor.h"
#include "common/core/thread_pool.h"
#include "common/engine/shard.h"

namespace gradkv::cli {
namespace {

constexpr std::size_t kKeys = 100;
constexpr std::size_t kLine = 16;  // Floats in a cache line.

// Every tensor repeats with this period, so the right answer is cheap to work out. It is a prime,
// so a slice in the wrong place shows.
constexpr std::size_t kPeriod = 1021;
using Pattern = std::vector<float>;

// Multiples of 1/64, whose sums are exact in any order.
Pattern GradientOf(std::size_t replica, bool last = false) {
  std::mt19937 random((2 * replica) + (last ? 1 : 0));
  Pattern pattern(kPeriod);
  for (float& value : pattern) value = (static_cast<float>(random() % 129) - 64) / 64;
  return pattern;
}

// The weights that one worker gets from the sum of the gradients, with nothing to exchange.
Pattern Expected(const Optimizer& optimizer, std::size_t replicas, int rounds) {
  Pattern sum(kPeriod);
  Pattern last(kPeriod);
  for (std::size_t replica = 0; replica < replicas; ++replica) {
    std::ranges::transform(sum, GradientOf(replica), sum.begin(), std::plus());
    std::ranges::transform(last, GradientOf(replica, /*last=*/true), last.begin(), std::plus());
  }
  Pattern weights(kPeriod);
  Store alone = Store::Create("local", {.rank = 0, .world_size = 1});
  alone.Init("w", View(weights));
  alone.SetOptimizer(optimizer);
  for (int round = 1; round <= rounds; ++round) {
    alone.PushPull("w", View(round < rounds ? sum : last), View(weights));
  }
  return weights;
}

std::span<float> Floats(const TensorView& tensor) {
  return {static_cast<float*>(tensor.data), tensor.size()};
}

void Copy(Gpu& gpu, const TensorView& to, const TensorView& from) {
  const std::unique_ptr<Stream> stream = gpu.NewStream();
  stream->Copy(to.data, from.data, from.bytes());
  stream->Synchronize();
}

void Fill(const Tensor& tensor, Gpu* gpu, const Pattern& pattern) {
  const Tensor host = gpu == nullptr ? tensor : NewHostTensor(tensor.shape, tensor.dtype);
  const std::span<float> values = Floats(host);
  for (std::size_t i = 0; i < values.size(); i += kPeriod) {
    std::copy_n(pattern.begin(), std::min(kPeriod, values.size() - i), &values[i]);
  }
  if (gpu != nullptr) Copy(*gpu, tensor, host);
}

Tensor OnHost(const Tensor& tensor, Gpu* gpu) {
  if (gpu == nullptr) return tensor;
  Tensor host = NewHostTensor(tensor.shape, tensor.dtype);
  Copy(*gpu, host, tensor);
  return host;
}

TensorView Part(TensorView whole, std::size_t begin, std::size_t most) {
  whole.data = Advance(whole.data, begin * sizeof(float));
  whole.shape = {static_cast<std::int64_t>(std::min(most, whole.size() - begin))};
  return whole;
}

class StoreWay final : public Way {
 public:
  StoreWay(const Workload& work, std::string backend, StoreOptions options,
           std::vector<Replica> replicas)
      : work_(work),
        backend_(std::move(backend)),
        replicas_(std::move(replicas)),
        threads_(options.devices.empty() ? work.workers : 1),
        workers_(threads_.size()) {
    options.world_size = threads_.size();
    options.interrupted = [this] { return failed_.load(); };
    Together([&](std::size_t rank) {
      StoreOptions own = options;
      own.rank = static_cast<int>(rank);
      workers_[rank].store = std::make_unique<Store>(Store::Create(backend_, own));
    });
    if (replicas_.empty()) TakeReplicasFromStores(options.devices);
    Together([this](std::size_t rank) { Prepare(rank); });
  }

  void Round() override {
    Together([this](std::size_t rank) { workers_[rank].store->PushPull(workers_[rank].entries); });
    ++rounds_;
  }

  // With a new gradient: a stale copy of the old one would pass, and under RMSProp a steady one
  // shows only its sign.
  void Check() override {
    const Pattern unwritten(kPeriod, std::numeric_limits<float>::quiet_NaN());
    for (const Replica& replica : replicas_) Fill(replica.weights, replica.gpu.get(), unwritten);
    for (std::size_t i = 0; i < replicas_.size(); ++i) {
      Fill(replicas_[i].gradient, replicas_[i].gpu.get(), GradientOf(i, /*last=*/true));
    }
    Round();
    const Pattern expected = Expected(work_.optimizer, replicas_.size(), rounds_);
    for (const Replica& replica : replicas_) {
      const Tensor host = OnHost(replica.weights, replica.gpu.get());
      const std::span<const float> weights = Floats(host);
      for (std::size_t i = 0; i < weights.size(); ++i) {
        const float right = expected[i % kPeriod];
        if (std::abs(weights[i] - right) <= 1e-5F * std::abs(right)) continue;
        throw MakeError(ErrorCode::kInternal,
                        "under {}, weight {} is {} and should be {}. That is a fault in gradkv or "
                        "in this machine, so no time is given.",
                        Quote(backend_), i, weights[i], right);
      }
    }
  }

  const std::vector<Replica>& replicas() const override { return replicas_; }

 private:
  struct Worker {
    std::unique_ptr<Store> store;
    std::vector<Entry> entries;
  };

  // Runs `body` for every rank at once. The first to throw interrupts the others' waits.
  void Together(const std::function<void(std::size_t)>& body) {
    std::exception_ptr first;
    threads_.ForEach(workers_.size(), [&](std::size_t rank) {
      try {
        body(rank);
      } catch (...) {
        if (!failed_.exchange(true)) first = std::current_exception();
      }
    });
    if (first) std::rethrow_exception(first);
  }

  void TakeReplicasFromStores(const std::vector<std::string>& devices) {
    const Shape shape = {static_cast<std::int64_t>(work_.parameters)};
    replicas_.resize(std::max(workers_.size(), devices.size()));
    Together([&](std::size_t rank) {
      Store& store = *workers_[rank].store;
      for (std::size_t i = rank; i < replicas_.size(); i += workers_.size()) {
        const std::string place = devices.empty() ? "host" : devices[i];
        Replica& replica = replicas_[i];
        replica.gradient = store.Empty(shape, DType::kFloat32, place);
        replica.weights = store.Empty(shape, DType::kFloat32, place);
        if (!devices.empty()) replica.gpu = OpenCuda()->Open(replica.weights.device.index);
        Fill(replica.gradient, replica.gpu.get(), GradientOf(i));
      }
    });
  }

  // Makes the keys, which start at zero, and describes a round.
  void Prepare(std::size_t rank) {
    Worker& worker = workers_[rank];
    Fill(replicas_[rank].weights, replicas_[rank].gpu.get(), Pattern(kPeriod));
    std::vector<Entry> initial;
    for (std::size_t key = 0; key < work_.keys(); ++key) {
      const std::size_t begin = key * work_.key_size();
      Entry& entry = worker.entries.emplace_back(Entry{key});
      for (std::size_t i = rank; i < replicas_.size(); i += workers_.size()) {
        entry.value.push_back(Part(replicas_[i].gradient, begin, work_.key_size()));
        entry.out.push_back(Part(replicas_[i].weights, begin, work_.key_size()));
      }
      initial.push_back({key, entry.out.front()});
    }
    worker.store->Init(std::move(initial));
    worker.store->SetOptimizer(work_.optimizer);
  }

  const Workload work_;
  const std::string backend_;
  std::vector<Replica> replicas_;
  std::atomic<bool> failed_ = false;
  ThreadPool threads_;
  std::vector<Worker> workers_;
  int rounds_ = 0;
};

// The first replica's weights are updated in place, and copied to the others a block at a time.
class HostFloor final : public Way {
 public:
  HostFloor(const Workload& work, std::vector<Replica> replicas)
      : replicas_(std::move(replicas)),
        state_(work.state_arrays()),
        size_(work.parameters / kLine * kLine),
        threads_(work.workers * ThreadsPerWorker(work.workers)) {
    for (Tensor& array : state_) {
      array = NewHostTensor(replicas_.front().weights.shape, DType::kFloat32);
      std::ranges::fill(Floats(array), 0);
    }
  }

  void Round() override {
    threads_.ForEach(CeilDiv(size_, kTask), [this](std::size_t task) {
      const std::size_t end = std::min(size_, (task + 1) * kTask);
      for (std::size_t i = task * kTask; i < end; i += kBlock) {
        Update(i, std::min(end, i + kBlock));
        HandOut(i, std::min(end, i + kBlock));
      }
#ifdef __SSE__
      _mm_sfence();
#endif
    });
  }

  const std::vector<Replica>& replicas() const override { return replicas_; }

 private:
  static constexpr std::size_t kBlock = 1024;
  static constexpr std::size_t kTask = 128 * kBlock;
  static constexpr std::size_t kBeyondCache = std::size_t{4} << 20;

  // Explicit vectors, so that the floor does not depend on what a compiler vectorizes.
  using Vector [[gnu::vector_size(16), gnu::may_alias]] = float;
  static constexpr std::size_t kLanes = sizeof(Vector) / sizeof(float);
  static constexpr std::size_t kVectors = kLine / kLanes;

  static Vector* At(const Tensor& array, std::size_t i) {
    return static_cast<Vector*>(array.data) + (i / kLanes);
  }

  void Update(std::size_t begin, std::size_t end) const {
    for (std::size_t i = begin; i < end; i += kLine) {
      Vector sum[kVectors] = {};
      const auto add_to = [&sum](Vector* line) {
        for (std::size_t v = 0; v < kVectors; ++v) line[v] += sum[v];
      };
      for (const Replica& replica : replicas_) {
        const Vector* const line = At(replica.gradient, i);
        for (std::size_t v = 0; v < kVectors; ++v) sum[v] += line[v];
      }
      for (const Tensor& array : state_) add_to(At(array, i));
      add_to(At(replicas_.front().weights, i));
    }
  }

  void HandOut(std::size_t begin, std::size_t end) const {
    const Vector* const from = At(replicas_.front().weights, begin);
    const std::size_t count = (end - begin) / kLanes;
    for (const Replica& replica : std::span(replicas_).subspan(1)) {
      Vector* const to = At(replica.weights, begin);
#ifdef __SSE__
      if (size_ >= kBeyondCache) {  // Writing past the cache saves reading what is overwritten.
        for (std::size_t v = 0; v < count; ++v) {
          _mm_stream_ps(reinterpret_cast<float*>(to + v), from[v]);
        }
        continue;
      }
#endif
      std::memcpy(to, from, count * sizeof(Vector));
    }
  }

  const std::vector<Replica> replicas_;
  std::vector<Tensor> state_;
  const std::size_t size_;  // In whole lines.
  ThreadPool threads_;
};

class GpuFloor final : public Way {
 public:
  explicit GpuFloor(std::vector<Replica> replicas) : replicas_(std::move(replicas)) {
    for (const Replica& replica : replicas_) streams_.push_back(replica.gpu->NewStream());
  }

  void Round() override {
    for (std::size_t i = 0; i < replicas_.size(); ++i) {
      const Replica& replica = replicas_[i];
      streams_[i]->Copy(replica.weights.data, replica.gradient.data, replica.weights.bytes());
    }
    for (const std::unique_ptr<Stream>& stream : streams_) stream->Synchronize();
  }

  const std::vector<Replica>& replicas() const override { return replicas_; }

 private:
  const std::vector<Replica> replicas_;
  std::vector<std::unique_ptr<Stream>> streams_;
};

}  // namespace

std::size_t Workload::key_size() const { return RoundUp(CeilDiv(parameters, kKeys), kLine); }

std::size_t Workload::keys() const { return CeilDiv(parameters, key_size()); }

std::size_t Workload::state_arrays() const {
  return Shard::StateBytes(optimizer, 1) / sizeof(float);
}

std::vector<Replica> MakeOrdinaryReplicas(const Workload& work) {
  const Shape shape = {static_cast<std::int64_t>(work.parameters)};
  std::vector<Replica> replicas(static_cast<std::size_t>(work.workers));
  for (std::size_t i = 0; i < replicas.size(); ++i) {
    replicas[i] = {NewHostTensor(shape, DType::kFloat32), NewHostTensor(shape, DType::kFloat32)};
    Fill(replicas[i].gradient, nullptr, GradientOf(i));
  }
  return replicas;
}

std::unique_ptr<Way> MakeStoreWay(const Workload& work, const std::string& backend,
                                  StoreOptions options, std::vector<Replica> replicas) {
  return std::make_unique<StoreWay>(work, backend, std::move(options), std::move(replicas));
}

std::unique_ptr<Way> MakeHostFloor(const Workload& work, std::vector<Replica> replicas) {
  return std::make_unique<HostFloor>(work, std::move(replicas));
}

std::unique_ptr<Way> MakeGpuFloor(std::vector<Replica> replicas) {
  return std::make_unique<GpuFloor>(std::move(replicas));
}

}  // namespace gradkv::cli
