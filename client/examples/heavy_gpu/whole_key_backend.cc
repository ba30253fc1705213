#include "whole_key_backend.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <mutex>
#include <numeric>
#include <utility>

#include "client/runtime/gpu_set.h"
#include "common/device/launcher.h"
#include "common/engine/shard.h"
#include "common/optim/optimizer.h"

namespace heavy_gpu {
namespace {

using namespace gradkv;

void Require(bool condition, const std::string& what) {
  if (!condition) throw Error(ErrorCode::kUnimplemented, "the whole-key backend takes " + what);
}

// Every call here finishes before it returns.
class Finished final : public Pending {
 public:
  void Wait() override {}
  bool Done() override { return true; }
};

// The store has checked every key, shape and dtype by the time a call gets here.
class WholeKeyBackend final : public Backend, public BackendMemory {
 public:
  explicit WholeKeyBackend(const StoreOptions& options) {
    GpuSet::CheckNames(options.devices);
    GpuSet gpus;
    gpus.Open(options.devices);
    Require(options.world_size == 1 && gpus.emulated(), "one worker with emulated devices.");
    for (const std::shared_ptr<Gpu>& gpu : gpus.named()) {
      pools_.push_back(std::make_shared<Pool>(gpu->name(), gpu, options.memory_limit));
      streams_.push_back(gpu->NewStream());
    }
  }

  // The largest key first, each to the GPU that holds least. It is as even as whole keys can be.
  void Init(std::span<const NewKey> keys) override {
    const std::scoped_lock lock(mu_);
    std::vector<std::size_t> order(keys.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](auto i) { return keys[i].value.size(); });
    std::vector<std::unique_ptr<OwnedKey>> placed(keys.size());
    for (const std::size_t i : order) placed[i] = Place(keys[i]);
    std::ranges::move(placed, std::back_inserter(keys_));
  }

  void SetRule(std::span<const KeyId> keys, const Optimizer& optimizer,
               RuleChange change) override {
    if (change == RuleChange::kExtend) return;  // A shard does that when a step needs it.
    const std::scoped_lock lock(mu_);
    std::vector<Shard::State> states;  // All of them first, so that a shortage changes nothing.
    for (const KeyId id : keys) states.push_back(keys_[id]->shard.Reserve(optimizer));
    for (std::size_t i = 0; i < keys.size(); ++i) {
      keys_[keys[i]]->shard.Reset(optimizer, std::move(states[i]));
    }
  }

  std::shared_ptr<Pending> Submit(Request request) override {
    const std::scoped_lock lock(mu_);
    Require(!request.options.training_step, "no training_step.");
    for (const Transfer& transfer : request.transfers) {
      Require(transfer.gradients.size() <= pools_.size(), "one gradient for each GPU at most.");
    }
    for (const Transfer& transfer : request.transfers) {
      OwnedKey& key = *keys_[transfer.key];
      if (!transfer.gradients.empty()) Update(key, transfer);
      for (const TensorView& out : transfer.outs) {
        key.stream->Copy(out.data, key.shard.value(), out.bytes());
      }
      key.stream->Synchronize();
    }
    return std::make_shared<Finished>();
  }

  BackendMemory& memory() override { return *this; }

  std::map<int, std::vector<MemoryUsage>> Usage() override {
    std::vector<MemoryUsage> usage;
    std::ranges::transform(pools_, std::back_inserter(usage), &Pool::Usage);
    return {{0, usage}};
  }

  void ResetPeak() override { std::ranges::for_each(pools_, &Pool::ResetPeak); }

  Tensor Empty(const Shape& shape, DType dtype, std::string_view place) override {
    const auto pool = std::ranges::find_if(
        pools_, [&](const auto& each) { return place.empty() || each->Usage().place == place; });
    Require(pool != pools_.end(), "only the places that Usage lists.");
    TensorView view{.dtype = dtype, .shape = shape};
    Buffer buffer = (*pool)->Allocate(view.bytes(), Purpose::kGradients);
    view.data = buffer.data();
    return {view, ShareWithUser(std::move(buffer))};
  }

  // With one worker, a collective has nobody to wait for.
  std::vector<std::string> AllGather(std::string_view /*call*/, std::string_view message) override {
    return {std::string(message)};
  }

  void Broadcast(std::span<const Entry> entries) override {
    for (const Entry& entry : entries) {
      for (const TensorView& out : entry.out) {
        if (out.data != entry.value[0].data) {
          streams_[0]->Copy(out.data, entry.value[0].data, out.bytes());
        }
      }
    }
    streams_[0]->Synchronize();
  }

  void Close(bool /*haste*/) override {
  }  // Nothing is in flight, and the memory goes with the store.

 private:
  struct OwnedKey {
    Stream* stream;               // The owner's.
    Shard shard;                  // The weights and the state.
    std::vector<Buffer> buffers;  // The merge buffer, then those that receive.
  };

  std::unique_ptr<OwnedKey> Place(const NewKey& new_key) {
    const TensorView& value = new_key.value;
    Require(value.dtype == DType::kFloat32 && !new_key.initializer, "float32 values only.");
    const std::vector<MemoryUsage> usage = Usage()[0];
    const auto owner = std::ranges::min_element(usage, {}, &MemoryUsage::weights) - usage.begin();
    Pool& pool = *pools_[owner];
    auto key = std::make_unique<OwnedKey>(OwnedKey{
        streams_[owner].get(), Shard(pool, value.dtype, value.size(), new_key.optimizer), {}});
    while (key->buffers.size() < pools_.size()) {
      key->buffers.push_back(pool.Allocate(value.bytes(), Purpose::kStaging));
    }
    key->stream->Copy(key->shard.value(), value.data, value.bytes());
    key->stream->Synchronize();
    return key;
  }

  void Update(OwnedKey& key, const Transfer& transfer) {
    const Pass update =
        key.shard.BeginRound("", {Decision::Action::kApplySum}, transfer.optimizer, 1)
            .value_or(Pass());
    std::byte* const merged = key.buffers[0].data();

    // The update kernel can add as well: a step of SGD at a rate of -1 is `merged += gradient`.
    const Pass add{.step = MakeStep(SGD{.lr = -1}, 1), .weights = merged, .value = merged};
    launcher_.Target(*key.stream);
    for (std::size_t i = 0; i < transfer.gradients.size(); ++i) {
      key.stream->Copy(key.buffers[i].data(), transfer.gradients[i].data, key.buffers[i].size());
      if (i > 0) launcher_.AddUpdate(add, 0, update.size, key.buffers[i].data(), nullptr);
      launcher_.Flush();
    }
    launcher_.AddUpdate(update, 0, update.size, merged, nullptr);
    launcher_.Flush();
  }

  std::vector<std::shared_ptr<Pool>> pools_;  // One for each GPU. It counts what Usage reports.
  std::vector<std::unique_ptr<Stream>> streams_;
  std::mutex mu_;
  std::vector<std::unique_ptr<OwnedKey>> keys_;
  Launcher launcher_;
};

}  // namespace

std::shared_ptr<Backend> MakeWholeKeyBackend(const StoreOptions& options) {
  return std::make_shared<WholeKeyBackend>(options);
}

}  // namespace heavy_gpu
