#include "client/backends/local/local_backend.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "client/backends/cpu_round/local_exchange.h"
#include "client/backends/cpu_round/shared_values.h"
#include "client/backends/cpu_round/stager.h"
#include "client/backends/local/local_rows.h"
#include "client/runtime/runtime_backend.h"
#include "common/core/tensor.h"
#include "common/engine/initializer.h"
#include "common/kernels/cpu/convert.h"

namespace gradkv {
namespace {

// A call this large has pushed its first outs out of the cache before it returns.
constexpr std::size_t kStreamFromBytes = std::size_t{16} << 20;

// Of gradients that wait for a slower rank, beyond which `backward` waits too.
constexpr std::size_t kMostReducingBytes = std::size_t{8} << 20;

// Keeps the shard, so that a round is one pass over memory.
class ShardOwner final : public Owner {
 public:
  ShardOwner(const LocalRows& rows, ShmCoordinator& group) : rows_(rows), group_(group) {}

  bool Apply(const Work& work, CpuBatch& batch) override {
    const Operation& operation = work.operation;
    Shard& shard = *work.key.shard;  // NOLINT(*-unchecked-optional-access): only an owner applies.
    if (work.decision.skips()) work.key.counters().skipped_round = operation.round;
    if (work.value_needed && work.decision.updates() && shard.value() == nullptr) {
      shard.EnsureValue();  // The weights have left their GPU.
      work.key.descriptor(group_.rank()).value = group_.heap()->Locate(shard.value(), 0);
    }
    const auto arrays = [&] { return std::pair(shard.progress().written, shard.average()); };
    const auto before = arrays();
    std::optional<Pass> pass =
        shard.BeginRound(work.key.name, work.decision, operation.transfer.optimizer, group_.size());
    if (arrays() != before) rows_.PublishArrays(work.key);
    if (!pass || work.key.Chains(operation.call->options)) return true;
    if (work.decision.holds()) {
      batch.AddPass(*pass, work.gradients, {}, &shard.norms());
      return true;
    }
    const CallOptions& options = operation.call->options;
    if (options.training_step) {
      const TensorView& out = operation.transfer.outs.front();
      void* const weights = Advance(out.data, work.key.own.offset);
      if (!work.key.IsView(out) || work.key.shared->edited()) pass->weights = weights;
      const bool may_skip_value = options.stage != Stage::kWhole || shard.value() == nullptr;
      if (may_skip_value && !work.value_needed && !work.key.shared) pass->value = weights;
    }
    pass->stream_outs = operation.call->bytes >= kStreamFromBytes;
    batch.AddPass(*pass, pass->num_gradients > 0 ? std::span(pass->gradients, 1) : work.gradients,
                  work.outs);
    return true;
  }

  bool Pull(const Operation& operation, const LocalKey& key, CpuBatch& batch) override {
    for (const TensorView& out : operation.transfer.outs) {
      if (key.IsView(out)) key.shared->Refresh(batch);
      for (const LocalKey::Part& part : key.parts) {
        if (!key.IsView(out)) batch.AddCopy(Advance(out.data, part.offset), part.value, part.bytes);
      }
    }
    return true;
  }

  // The average is in fp32 whatever the key's dtype, so each worker converts it for itself.
  bool Collect(const Operation& operation, const LocalKey& key, CpuBatch& batch) override {
    if (operation.call->options.stage != Stage::kReduce) return false;
    for (const TensorView& out : operation.transfer.outs) {
      for (const LocalKey::Part& part : key.parts) {
        const void* const average = rows_.Find(key, part, Array::kAverage,
                                               part.bytes / DTypeSize(key.dtype) * sizeof(float));
        batch.AddPass(ConversionPass(DType::kFloat32, Advance(out.data, part.offset), key.dtype,
                                     part.bytes / DTypeSize(key.dtype)),
                      std::span(&average, 1), {});
      }
    }
    return true;
  }

 private:
  const LocalRows& rows_;
  ShmCoordinator& group_;
};

class LocalBackend final : public RuntimeBackend {
 public:
  LocalBackend(const StoreOptions& options, std::string_view type)
      : RuntimeBackend(options, type),
        pool_(std::make_shared<Pool>("host", group().heap(), options.memory_limit)),
        partition_(group().size()),
        stager_(*pool_, heap(), gpus(), session().queue(), keys_),
        rows_(group(), keys_),
        owner_(rows_, group()),
        exchange_(group(), session().queue(), keys_, owner_),
        row_exchange_(group(), session().queue(), rows_) {
    gpus().Open(options.devices);
    AddPlace(pool_, {});
    session().Attach(exchange_, row_exchange_);
  }

  void Init(std::span<const NewKey> new_keys) override {
    Partition partition = partition_;
    std::vector<LocalKey> keys;
    NewSharedValues shared(collectives(), group(), new_keys);
    AgreeOnKeys<PushDescriptor>(*pool_, new_keys.size(), [&](const auto& control) {
      for (const NewKey& key : new_keys)
        keys.push_back(Place(key, partition, shared, control, keys.size()));
    });
    try {
      shared.Fill(keys, gpus());
      for (LocalKey& key : keys) FillValues(key, new_keys[key.index]);
      collectives().Barrier("init");
    } catch (const Error& error) {
      session().Fail(error);
    }

    AdmitKeys(keys.size(), [&] {
      partition_ = std::move(partition);
      std::ranges::move(keys, std::back_inserter(keys_));
    });
  }

  // Nobody may read the old state's address once one worker has returned.
  void SetRule(std::span<const KeyId> keys, const Optimizer& optimizer,
               RuleChange change) override {
    RuntimeBackend::SetRule(keys, optimizer, change);
    if (change == RuleChange::kExtend) return;
    if (const auto pause = session().Pause()) {
      for (const KeyId key : keys) rows_.PublishArrays(keys_[key]);
    }
    collectives().Barrier("set_optimizer");
  }

  std::vector<Norms> AverageNorms(std::span<const KeyId> keys) override {
    session().Enter();
    const auto pause = session().Pause();
    std::vector<Norms> norms;
    for (const KeyId key : keys) {
      std::optional<Shard>& shard = keys_[key].shard;
      norms.emplace_back(shard ? shard->norms() : Norms());
      for (const Norms& part : keys_[key].chained_norms) norms.back().Add(part);
    }
    return norms;
  }

  std::shared_ptr<void> Lend(KeyId key) override {
    const auto pause = session().Pause();
    return LendValue(keys_[key]);
  }

  std::vector<bool> Edited(std::span<const KeyId> keys) override {
    const auto pause = session().Pause();
    return FindEdits(keys_, keys);
  }

  // With nobody to wait for, a push's round is cheaper than its copy.
  std::shared_ptr<Pending> Submit(Request request) override {
    const bool at_once = request.kind == Request::Kind::kPush && group().size() == 1;
    const bool reduces = request.options.stage == Stage::kReduce;
    if (at_once) request.kind = Request::Kind::kPushPull;
    std::shared_ptr<Pending> pending = RuntimeBackend::Submit(std::move(request));
    if (at_once) pending->Wait();
    if (reduces) session().LimitReduces(kMostReducingBytes);
    return pending;
  }

 private:
  std::vector<Shard*> ShardsOf(std::span<const KeyId> keys) override {
    std::vector<Shard*> shards;
    for (const KeyId key : keys) {
      if (auto& shard = keys_[key].shard) shards.push_back(&*shard);
    }
    return shards;
  }

  Attachments Attach(Request& request) override {
    GiveAgreedOnce(request);
    return stager_.Stage(request);
  }

  Pool& RowPool() override { return *pool_; }

  void ReadRows(std::span<const RowRead> reads) override {
    const auto pause = session().Pause();
    for (const RowRead& read : reads) rows_.Read(read.request, read.rows, read.out);
  }

  // Works out who owns what, and makes this worker's shard.
  LocalKey Place(const NewKey& new_key, Partition& partition, NewSharedValues& shared,
                 const std::shared_ptr<ControlBlock<PushDescriptor>>& control, std::size_t index) {
    const bool on_gpu = gpus().Find(new_key.value, 0) != nullptr;
    const DType dtype = new_key.value.dtype;
    const std::size_t width = DTypeSize(dtype);
    LocalKey key(new_key, control, index);
    Slice own;
    for (const Slice& slice : partition.Place(new_key.value.size(), width, new_key.dealt_width)) {
      const LocalKey::Part part{slice.owner, slice.begin * width, slice.size * width};
      if (key.AddPart(part, group().rank())) own = slice;
    }
    key.chained = group().size() > 1 && std::ssize(key.parts) == group().size();
    Buffer value = shared.Place(key, *pool_);
    if (!key.owned) return key;
    Shard& shard = key.shard.emplace(MakeShard(*pool_, new_key, own, std::move(value)));
    if (!on_gpu && group().size() > 1) shard.EnsureValue();  // The others collect from there.
    control->own(index).value = heap().Locate(shard.value(), key.own.bytes);
    control->own(index).average = heap().Locate(shard.room_for_average(), 0);
    return key;
  }

  // Rank 0 copies a value to every owner. With an initializer, each makes its own part.
  void FillValues(LocalKey& key, const NewKey& new_key) {
    rows_.PublishArrays(key);
    const std::size_t width = DTypeSize(key.dtype);
    for (LocalKey::Part& part : key.parts) {
      if (key.shared) part.value = key.shared->shared() + part.offset;
      if (key.shared || !new_key.keeps_value) continue;
      part.value = heap().Resolve(key.descriptor(part.owner).value, part.bytes);
      if (!new_key.initializer) {
        if (group().rank() == 0) gpus().Read(new_key.value, part.offset, part.value, part.bytes);
      } else if (part.owner == group().rank()) {
        Generate(*new_key.initializer, key.dtype, part.offset / width, part.bytes / width,
                 part.value, {new_key.dealt_rows(), new_key.dealt_width});
      }
    }
  }

  void FreeKeys(bool last) override {
    for (LocalKey& key : keys_) {
      if (last) break;
      key.control->Abandon();
      if (key.shard) key.shard->Abandon();
    }
    keys_.clear();
    stager_.Clear();
  }

  const std::shared_ptr<Pool> pool_;
  Partition partition_;
  std::deque<LocalKey> keys_;
  Stager stager_;
  LocalRows rows_;
  ShardOwner owner_;
  LocalExchange exchange_;
  RowExchange row_exchange_;
};

}  // namespace

std::shared_ptr<Backend> MakeLocalBackend(std::string_view type, const StoreOptions& options) {
  CheckHostOptions(type, options);
  ThreadsPerWorker(1);  // A bad GRADKV_THREADS is refused before the others count on this rank.
  return std::make_shared<LocalBackend>(options, type);
}

}  // namespace gradkv
