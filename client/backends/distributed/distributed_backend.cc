#include "client/backends/distributed/distributed_backend.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

#include "client/backends/cpu_round/local_exchange.h"
#include "client/backends/cpu_round/shared_values.h"
#include "client/backends/distributed/elastic_backend.h"
#include "client/backends/distributed/host_ring.h"
#include "client/backends/distributed/key_admin.h"
#include "client/backends/distributed/relay.h"
#include "client/backends/distributed/remote_rows.h"
#include "client/hosts/hosts.h"
#include "client/runtime/runtime_backend.h"
#include "common/engine/waits.h"
#include "proto/contract.h"

namespace gradkv {
namespace {

// Of gradients on their way, beyond which `backward` waits. It is enough to keep a network busy.
constexpr std::size_t kMostReducingBytes = std::size_t{256} << 20;

std::vector<std::size_t> WeightsOf(const Servers& servers) {
  std::vector<std::size_t> weights;
  for (const Endpoint& endpoint : servers.endpoints()) weights.push_back(endpoint.weight);
  return weights;
}

RemoteKey PlaceOnServers(const NewKey& new_key, Partition& partition) {
  const TensorView& value = new_key.value;
  const std::size_t width = DTypeSize(value.dtype);
  const std::size_t whole = wire::ChunkElements(width);
  RemoteKey key;
  key.dtype = value.dtype;
  key.slices = partition.Place(value.size(), width, new_key.dealt_width);
  for (const Slice& slice : key.slices) {
    for (std::size_t index = 0; index < wire::CountChunks(slice.size, width); ++index) {
      const std::size_t begin = slice.begin + (index * whole);
      key.chunks.push_back({slice.owner, index, begin, std::min(whole, slice.end() - begin)});
    }
  }
  return key;
}

// A reduce whose gradients the GPUs have taken.
class Scattered final : public Pending {
 public:
  Scattered(std::shared_ptr<Pending> round, Fence gradients_read)
      : round_(std::move(round)), gradients_read_(std::move(gradients_read)) {}

  void Wait() override { round_->Wait(); }
  bool Done() override { return round_->Done(); }
  bool ReleaseGradients(const TensorView& user) override {
    return Done() || gradients_read_.Order(user);
  }

 private:
  const std::shared_ptr<Pending> round_;
  const Fence gradients_read_;
};

// A round runs over shared memory as under `local`, among the workers that sum on this host, or
// with this one alone. But where an owner would apply the rule, it relays its part to the servers.
class DistributedBackend final : public RuntimeBackend {
 public:
  DistributedBackend(const StoreOptions& options, const wire::Compression& compression)
      : RuntimeBackend(options, JoinServers(options)),
        async_(options.mode == "async"),
        memory_limit_(options.memory_limit),
        coordinator_(static_cast<GrpcCoordinator&>(session().coordinator())),
        pool_(std::make_shared<Pool>("host", group().heap(), options.memory_limit)),
        partition_(WeightsOf(coordinator_.servers())),
        stager_(*pool_, heap(), gpus(), session().queue(), keys_),
        relay_(coordinator_, remote_keys_, compression),
        exchange_(group(), session().queue(), keys_, relay_),
        rows_(coordinator_, session(), keys_, remote_keys_) {
    gpus().Open(options.devices);
    AddPlace(pool_, {});
    session().Attach(exchange_, rows_);
  }

  void Init(std::span<const NewKey> new_keys) override {
    const KeyId first = keys_.size();
    const int leader = coordinator_.leader();
    const bool leads = changes_servers();
    KeyAdmin admin(coordinator_, session(), "init");
    Partition partition = partition_;
    std::vector<LocalKey> keys;
    std::vector<RemoteKey> remote_keys;
    NewSharedValues shared(collectives(), group(), new_keys);
    if (!new_keys.empty() && new_keys.front().holds_average) FormRing(new_keys);
    bool reserved = false;
    try {
      AgreeOnKeys<PushDescriptor>(*pool_, new_keys.size(), [&](const auto& control) {
        for (const NewKey& key : new_keys) {
          gpus().Find(key.value, 0);
          RemoteKey& remote = remote_keys.emplace_back(PlaceOnServers(key, partition));
          keys.push_back(PlaceOnHost(key, first + keys.size(), remote, control, keys.size()));
          remote.shared_part = shared.Place(keys.back(), *pool_);
        }
        if (const std::scoped_lock lock(ring_mu_); ring_)
          ring_->Reserve(keys, new_keys, first, *pool_);
        if (leads) admin.AddKeys(first, new_keys, remote_keys);
        reserved = leads;
      });
    } catch (const Error&) {
      if (reserved) admin.Conclude(/*commit=*/false);
      throw;
    }

    try {
      shared.Fill(keys, gpus());
      if (leads) {
        admin.Conclude(/*commit=*/true);
        admin.Fill(first, new_keys, remote_keys, gpus());
      }
      collectives().Barrier("init");
      if (coordinator_.leader() != leader) throw LeaderLost(leader, "init");
    } catch (const Error& error) {
      session().Fail(error);
    }

    if (const std::scoped_lock lock(ring_mu_); ring_) ring_->Admit();
    AdmitKeys(keys.size(), [&] {
      partition_ = std::move(partition);
      std::ranges::move(keys, std::back_inserter(keys_));
      std::ranges::move(remote_keys, std::back_inserter(remote_keys_));
    });
  }

  void SetRule(std::span<const KeyId> keys, const Optimizer& optimizer,
               RuleChange change) override {
    session().Enter();
    KeyAdmin admin(coordinator_, session(), "set_optimizer");
    if (coordinator_.sits_out()) return;
    if (change == RuleChange::kExtend) return admin.ExtendRule(keys, optimizer, SlicesByKey());
    const int leader = coordinator_.leader();
    session().Drain({keys.begin(), keys.end()});
    if (async_)
      collectives().Barrier("set_optimizer");  // Others' pushes may still be on their way.
    collectives().Agree("set_optimizer", [&] {
      if (!leads()) return "";
      admin.ResetRule(keys, optimizer, SlicesByKey());
      admin.Conclude(/*commit=*/true);
      return "";
    });
    if (coordinator_.leader() != leader) Fail(LeaderLost(leader, "set_optimizer"));
  }

  std::shared_ptr<Pending> Submit(Request request) override {
    const bool reduces = request.options.stage == Stage::kReduce;
    if (reduces || request.options.stage == Stage::kApplyHeld) {
      session().Enter();
      const std::scoped_lock lock(ring_mu_);
      if (ring_ && ring_->Takes(request)) return SubmitThroughRing(std::move(request));
    }
    std::shared_ptr<Pending> pending = RuntimeBackend::Submit(std::move(request));
    if (reduces) session().LimitReduces(kMostReducingBytes);
    return pending;
  }

  void Amend(NewKey& key) override { key.keeps_value = true; }

  std::shared_ptr<void> Lend(KeyId key) override {
    const auto pause = session().Pause();
    return LendValue(keys_[key]);
  }

  std::vector<bool> Edited(std::span<const KeyId> keys) override {
    const auto pause = session().Pause();
    return FindEdits(keys_, keys);
  }

  std::shared_ptr<Pending> PushRows(const RowRequest& request) override {
    if (!request.overwrites && LacksRule(request.optimizer)) throw NoRule(request.label);
    if (request.restores) {
      const auto pause = session().Pause();
      if (auto& compressor = remote_keys_[request.key].compressor) compressor->DropResidual();
    }
    return RuntimeBackend::PushRows(request);
  }

  std::vector<Norms> AverageNorms(std::span<const KeyId> keys) override {
    session().Enter();
    return KeyAdmin(coordinator_, session(), "norm").AverageNorms(keys, SlicesByKey());
  }

  std::vector<KeyProgress> Progress(std::span<const KeyId> keys) override {
    session().Enter();
    if (!leads() && !coordinator_.elastic()) return std::vector<KeyProgress>(keys.size());
    return KeyAdmin(coordinator_, session(), "save").Progress(keys, SlicesByKey());
  }

  GrpcCoordinator& coordinator() { return coordinator_; }

 private:
  bool changes_servers() { return leads() && !coordinator_.sits_out(); }

  // Collective. The first keys that can be reduced decide.
  void FormRing(std::span<const NewKey> keys) {
    const std::scoped_lock lock(ring_mu_);
    if (std::exchange(ring_decided_, true) || group().size() == 1) return;
    ring_ = HostRing::Form(session(), gpus(), keys, memory_limit_);
    if (!ring_) return;
    const Member& member = ring_->member();
    AddPlace(member.memory->pool().shared_from_this(), member.gpu->device());
  }

  std::shared_ptr<Pending> SubmitThroughRing(Request request) {
    std::vector<KeyId> keys;
    for (const Transfer& transfer : request.transfers) keys.push_back(transfer.key);
    session().Drain(keys);  // An earlier round may still send from their pinned memory.
    if (request.options.stage == Stage::kReduce) {
      Fence gradients_read;
      Attachments attachments = ring_->Scatter(request, gradients_read);
      return std::make_shared<Scattered>(
          session().Submit(std::move(request), std::move(attachments)), std::move(gradients_read));
    }
    std::shared_ptr<Pending> round = session().Submit(request, ring_->StageWeights(request));
    round->Wait();
    ring_->Gather(request);
    return round;
  }

  std::vector<Shard*> ShardsOf(std::span<const KeyId> /*keys*/) override { return {}; }
  Pool& RowPool() override { return *pool_; }

  void ReadRows(std::span<const RowRead> reads) override { rows_.Read(reads); }

  bool LacksRule(const Optimizer& optimizer) const {
    return async_ && std::holds_alternative<Sum>(optimizer);
  }

  static Error NoRule(std::string_view label) {
    return MakeError(ErrorCode::kFailedPrecondition,
                     "{}: in async mode there are no rounds to sum, so a key needs an optimizer. "
                     R"(Call set_optimizer, or use mode="sync".)",
                     label);
  }

  KeyAdmin::Slices SlicesByKey() {
    return [this](KeyId key) {
      const auto pause = session().Pause();
      return remote_keys_[key].slices;
    };
  }

  Attachments Attach(Request& request) override {
    const Stage stage = request.options.stage;
    GiveAgreedOnce(request, /*everyone=*/coordinator_.elastic());
    for (const Transfer& transfer : request.transfers) {
      if (request.kind == Request::Kind::kPull) break;
      const LocalKey& key = keys_[transfer.key];
      if (LacksRule(transfer.optimizer)) throw NoRule(fmt::format("push of {}", Quote(key.name)));
      ReserveForPushes(key, remote_keys_[transfer.key]);
      if (key.owned && transfer.gradients.size() > 1) {
        relay_.ReserveSum(remote_keys_[transfer.key], key, *pool_);
      }
    }
    Attachments attachments = stager_.Stage(request);
    // An agreed gradient has been through the compression once, and only one worker sends it.
    if (stage != Stage::kApplyAgreed) return attachments;
    for (auto& attachment : attachments) {
      if (!attachment) attachment = std::make_unique<Staging>();
      static_cast<Staging&>(*attachment).exact = true;
    }
    return attachments;
  }

  // Room for compression, for the sum of the host's workers, and for the result that they collect.
  void ReserveForPushes(const LocalKey& key, RemoteKey& remote) {
    relay_.ReserveCompressor(remote, key, *pool_);
    if (!key.owned || group().size() == 1) return;
    if (!remote.value) {
      remote.value = pool_->Allocate(key.own.bytes, Purpose::kStaging);
      key.control->own(key.index).value = heap().Locate(remote.value.data(), key.own.bytes);
    }
    relay_.ReserveSum(remote, key, *pool_);
  }

  // Deals the key's chunks out to this host's workers in even runs. If there are too few to go
  // round, workers take turns by key.
  LocalKey PlaceOnHost(const NewKey& new_key, KeyId id, RemoteKey& remote,
                       const std::shared_ptr<ControlBlock<PushDescriptor>>& control,
                       std::size_t index) {
    const auto workers = static_cast<std::size_t>(group().size());
    const std::size_t chunks = remote.chunks.size();
    const std::size_t owners = std::min(workers, chunks);
    const std::size_t width = DTypeSize(remote.dtype);
    LocalKey key(new_key, control, index);
    for (std::size_t i = 0; i < owners; ++i) {
      const auto owner = static_cast<int>((id % (workers - owners + 1)) + i);
      const std::size_t first = chunks * i / owners;
      const std::size_t end = chunks * (i + 1) / owners;
      const std::size_t offset = remote.chunks[first].begin * width;
      const std::size_t limit = end == chunks ? key.bytes : remote.chunks[end].begin * width;
      if (!key.AddPart({owner, offset, limit - offset}, group().rank())) continue;
      remote.first = first;
      remote.end = end;
    }
    remote.is_weights_source = coordinator_.elastic();  // Whichever rank closes the round.
    for (int rank = 0; rank < group().size(); ++rank) {
      remote.is_weights_source |=
          !async_ && std::cmp_equal(group().JobRank(rank), id % coordinator_.size());
    }
    if (!new_key.table) ReserveForPushes(key, remote);
    return key;
  }

  void FreeKeys(bool last) override {
    for (KeyId id = 0; !last && id < keys_.size(); ++id) {
      keys_[id].control->Abandon();
      remote_keys_[id].value.Abandon();
    }
    keys_.clear();
    remote_keys_.clear();
    stager_.Clear();
    const std::scoped_lock lock(ring_mu_);
    ring_.reset();
  }

  const bool async_;
  const std::optional<std::size_t> memory_limit_;
  GrpcCoordinator& coordinator_;
  const std::shared_ptr<Pool> pool_;
  Partition partition_;  // Over the servers.
  std::deque<LocalKey> keys_;
  std::deque<RemoteKey> remote_keys_;
  Stager stager_;
  Relay relay_;
  LocalExchange exchange_;
  RemoteRows rows_;

  std::mutex ring_mu_;
  bool ring_decided_ = false;
  std::unique_ptr<HostRing> ring_;
};

}  // namespace

std::shared_ptr<Backend> MakeDistributedBackend(const StoreOptions& options) {
  const wire::Compression compression(options.compression, options.compression_threshold);
  GpuSet::CheckNames(options.devices);
  ThreadsPerWorker(1);  // A bad GRADKV_THREADS is refused before the others count on this rank.
  if (options.min_workers) CheckElasticOptions(options);
  const auto backend = std::make_shared<DistributedBackend>(options, compression);
  if (!options.min_workers) return backend;
  return MakeElasticBackend(backend, backend->coordinator());
}

}  // namespace gradkv
