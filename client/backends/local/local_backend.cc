#include "client/backends/local/local_backend.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "client/backends/host/host_backend.h"
#include "client/backends/local/local_exchange.h"
#include "client/backends/local/stager.h"
#include "common/core/tensor.h"

namespace gradkv {
namespace {

// A call this large has pushed its first outs out of the cache before it returns.
constexpr std::size_t kStreamFromBytes = std::size_t{16} << 20;

// Keeps the shard, so that a round is one pass over memory.
class ShardOwner final : public Owner {
 public:
  bool Apply(const Work& work, CpuBatch& batch) override {
    const Operation& operation = work.operation;
    if (work.round.skipped()) {
      work.key.tally().skipped_round = operation.round;
      return true;
    }
    // NOLINTNEXTLINE(*-unchecked-optional-access): only an owner applies.
    Pass pass = work.key.shard->NextPass(work.round.optimizer());
    if (operation.call->options.training_step) {
      pass.weights = Advance(operation.transfer.outs.front().data, work.key.own.offset);
    }
    pass.stream_outs = operation.call->bytes >= kStreamFromBytes;
    batch.AddPass(pass, work.gradients, work.outs);
    return true;
  }

  bool Pull(const Operation& operation, const LocalKey& key, CpuBatch& batch) override {
    for (const TensorView& out : operation.transfer.outs) {
      for (const LocalKey::Part& part : key.parts) {
        batch.AddCopy(Advance(out.data, part.offset), part.value, part.bytes);
      }
    }
    return true;
  }
};

class LocalBackend final : public HostBackend {
 public:
  LocalBackend(const StoreOptions& options, std::string_view type)
      : HostBackend(options, type),
        pool_(std::make_shared<Pool>("host", group().heap(), options.memory_limit)),
        partition_(group().size()),
        stager_(*pool_, heap(), gpus(), session().queue(), keys_),
        exchange_(group(), session().queue(), keys_, owner_) {
    gpus().Open(options.devices);
    AddPlace(pool_, {});
    session().Attach(exchange_);
  }

  void Init(std::span<const NewKey> new_keys) override {
    Partition partition = partition_;
    std::vector<LocalKey> keys;
    std::shared_ptr<Board<Post>> board;
    const std::vector<std::string> addresses = collectives().Agree("init", [&] {
      board = std::make_shared<Board<Post>>(*pool_, heap(), new_keys.size());
      for (const NewKey& key : new_keys) keys.push_back(Place(key, partition, board, keys.size()));
      return board->address();
    });
    try {
      board->Join(addresses);
      for (LocalKey& key : keys) FindValues(key, new_keys[key.index].value);
      collectives().Barrier("init");
    } catch (const Error& error) {
      session().Fail(error);
    }

    AdmitKeys(keys.size(), [&] {
      partition_ = std::move(partition);
      std::ranges::move(keys, std::back_inserter(keys_));
    });
  }

  // With nobody to wait for, a push's round is cheaper than its copy.
  std::shared_ptr<Pending> Submit(Request request) override {
    const bool at_once = request.kind == Request::Kind::kPush && group().size() == 1;
    if (at_once) request.kind = Request::Kind::kPushPull;
    std::shared_ptr<Pending> pending = HostBackend::Submit(std::move(request));
    if (at_once) pending->Wait();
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

  Attachments Attach(Request& request) override { return stager_.Stage(request); }

  // Works out who owns what, and makes this worker's shard.
  LocalKey Place(const NewKey& new_key, Partition& partition,
                 const std::shared_ptr<Board<Post>>& board, std::size_t index) {
    gpus().Find(new_key.value, 0);
    const DType dtype = new_key.value.dtype;
    const std::size_t width = DTypeSize(dtype);
    LocalKey key;
    key.name = new_key.name;
    key.bytes = new_key.value.bytes();
    key.board = board;
    key.index = index;
    for (const Slice& slice : partition.Place(new_key.value.size(), width)) {
      key.parts.push_back({slice.owner, slice.begin * width, slice.size * width, nullptr});
      if (slice.owner != group().rank()) continue;
      key.owned = true;
      key.own = key.parts.back();
      const Shard& shard = key.shard.emplace(*pool_, dtype, slice.size, new_key.optimizer);
      board->own(index).value = heap().Locate(shard.value(), key.own.bytes);
    }
    return key;
  }

  // Rank 0 also fills them.
  void FindValues(LocalKey& key, const TensorView& initial) {
    for (LocalKey::Part& part : key.parts) {
      part.value = heap().Resolve(key.post(part.owner).value, part.bytes);
      if (group().rank() == 0) gpus().Read(initial, part.offset, part.value, part.bytes);
    }
  }

  void FreeKeys(bool last) override {
    for (LocalKey& key : keys_) {
      if (last) break;
      key.board->Abandon();
      if (key.shard) key.shard->AbandonValue();
    }
    keys_.clear();
    stager_.Clear();
  }

  const std::shared_ptr<Pool> pool_;
  Partition partition_;
  std::deque<LocalKey> keys_;
  Stager stager_;
  ShardOwner owner_;
  LocalExchange exchange_;
};

}  // namespace

std::shared_ptr<Backend> MakeLocalBackend(const StoreOptions& options) {
  return MakeLocalBackendAs("local", options);
}

std::shared_ptr<Backend> MakeLocalBackendAs(std::string_view type, const StoreOptions& options) {
  CheckHostOptions(type, options);
  ThreadsPerWorker(1);  // A bad GRADKV_THREADS is refused before the others count on this rank.
  return std::make_shared<LocalBackend>(options, type);
}

}  // namespace gradkv
