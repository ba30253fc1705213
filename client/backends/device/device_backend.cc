#include "client/backends/device/device_backend.h"

#include <algorithm>
#include <limits>
#include <sstream>
#include <utility>

#include "client/backends/device/connect.h"
#include "client/backends/device/device_exchange.h"
#include "client/backends/device/shm_peers.h"
#include "client/runtime/runtime_backend.h"
#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/log.h"
#include "common/core/tensor.h"
#include "common/engine/initializer.h"

namespace gradkv {
namespace {

constexpr std::size_t kNoLimit = std::numeric_limits<std::size_t>::max();

// A lone worker drives every GPU. Several take one each, which a launcher may have left as the
// only one that each can see.
std::vector<std::string> DefaultDevices(int rank, int workers) {
  const int visible = OpenCuda()->Count();
  if (workers > 1) return {fmt::format("cuda:{}", visible == 1 ? 0 : rank)};
  std::vector<std::string> names(static_cast<std::size_t>(visible));
  for (int index = 0; index < visible; ++index) names[index] = fmt::format("cuda:{}", index);
  return names;
}

class DeviceBackend final : public RuntimeBackend {
 public:
  // With `offloading_gpu` the shards are on the host.
  DeviceBackend(ControlPlane control, const StoreOptions& options,
                const std::optional<std::string>& offloading_gpu)
      : RuntimeBackend(options, std::move(control.coordinator)),
        records_(std::make_shared<Pool>("host", group().heap(), std::nullopt)),
        partition_(FormRing(options, control.rank_on_host, offloading_gpu)),
        rows_(group(), keys_, ring_),
        peers_(control.make_peers({session(), collectives(), records_, keys_, ring_, rows_})),
        exchange_(session(), keys_, ring_, *peers_, rows_, options.timeout) {
    session().Attach(exchange_, peers_->row_exchange());
  }

  void Init(std::span<const NewKey> new_keys) override {
    Partition partition = partition_;
    std::vector<DeviceKey> keys;
    std::vector<KeyCost> costs;
    std::ranges::transform(new_keys, std::back_inserter(costs), CostOf);
    AgreeOnKeys<Announcement>(*records_, new_keys.size(), [&](const auto& control) {
      const std::scoped_lock lock(submit_mu());
      try {
        for (const NewKey& key : new_keys) {
          keys.push_back(Place(key, partition, control, keys.size()));
          growth_ = std::max(growth_, BucketGrowth(key.value.dtype));
        }
        if (offloads()) AddNotes(keys, new_keys);
        ReserveBlock(BlockBytesFor(partition));
      } catch (const Error& error) {
        costs.insert(costs.begin(), costs_.begin(), costs_.end());
        throw Advise(error, costs);
      }
    });
    try {
      FillValues(keys, new_keys);
      AdmitKeys(keys.size(), [&] {
        partition_ = std::move(partition);
        costs_.insert(costs_.end(), costs.begin(), costs.end());
        exchange_.set_block_bytes(BlockBytesFor(partition_));
        std::ranges::move(keys, std::back_inserter(keys_));
      });
      collectives().Barrier("init");  // From here on a peer may need this worker for these keys.
    } catch (const Error& error) {
      session().Fail(error);
    }
  }

  void SetRule(std::span<const KeyId> keys, const Optimizer& optimizer,
               RuleChange change) override {
    RuntimeBackend::SetRule(keys, optimizer, change);
    if (change == RuleChange::kExtend) return;
    if (const std::unique_lock lock(submit_mu()); lock) SetCosts(costs_, keys, optimizer);
    collectives().Barrier("set_optimizer");  // Or a slow worker would serve the old state.
  }

  // NCCL deadlocks if ranks order their collectives differently against those of another
  // communicator, such as SyncBatchNorm's. So a call that nobody may wait for is still queued on
  // the GPUs before its caller goes on.
  std::shared_ptr<Pending> Submit(Request request) override {
    const bool stream_ordered = request.options.stream_ordered;
    std::shared_ptr<Pending> pending = RuntimeBackend::Submit(std::move(request));
    if (stream_ordered) session().AwaitIssue(*pending);
    return pending;
  }

  void Amend(NewKey& key) override { key.holds_average |= offloads() && !key.keeps_value; }

  void QueueAverageNorms(std::span<const KeyId> keys, const TensorView& out) override {
    session().Enter();
    Gpu* const gpu = gpus().Find(out, 0);
    if (ring_.members.size() > 1 || gpu != ring_.members[0].gpu.get()) {
      throw Error(ErrorCode::kInvalidArgument,
                  "norm: the out must be on the worker's only GPU. Otherwise use AverageNorms.");
    }
    const auto pause = session().Pause();
    rows_.QueueNorms(keys, 0, *gpu->CallerStream(out.stream), static_cast<Norms*>(out.data));
  }

  std::vector<Norms> AverageNorms(std::span<const KeyId> keys) override {
    session().Enter();
    const auto pause = session().Pause();
    return rows_.AverageNorms(keys);
  }

  // Freeing waits for the whole GPU, and so for any collective that is running.
  std::size_t Trim() override {
    const std::scoped_lock lock(submit_mu());
    const auto pause = session().Pause();
    return exchange_.idle() ? FreeCache() : 0;
  }

 private:
  bool offloads() const { return ring_.offload != nullptr; }
  int rank() const { return session().coordinator().rank(); }
  int workers() const { return session().coordinator().size(); }

  std::vector<Shard*> ShardsOf(std::span<const KeyId> keys) override {
    std::vector<Shard*> shards;
    for (const KeyId key : keys) {
      for (DeviceKey::Own& own : keys_[key].own) shards.push_back(&own.shard);
    }
    return shards;
  }

  Attachments Attach(Request& request) override try {
    return PlaceTensors(request, keys_, ring_, gpus());
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kResourceExhausted || request.kind != Request::Kind::kPush)
      throw;
    throw MakeError(error.code(), "{} push copies its gradients, and pushpull does not.",
                    error.what());
  }

  Pool& RowPool() override { return *records_; }

  void ReadRows(std::span<const RowRead> reads) override {
    for (const auto& [request, rows, bytes, out] : reads) {
      if (workers() == 1) session().Drain({request.key});  // A reduce may still be running.
      peers_->reads().Read(request, rows, bytes, out);
    }
  }

  void ReserveForRounds() override { ReserveBlock(block_bytes_); }

  Error ExplainRule(const Error& error, std::span<const KeyId> keys,
                    const Optimizer& optimizer) override {
    std::vector<KeyCost> costs = costs_;
    SetCosts(costs, keys, optimizer);
    return Advise(error, costs);
  }

  static void SetCosts(std::vector<KeyCost>& costs, std::span<const KeyId> keys,
                       const Optimizer& optimizer) {
    for (const KeyId key : keys) costs[key].optimizer = optimizer;
  }

  // Collective. Opens the GPUs, numbers them, and returns how many there are in all.
  int FormRing(const StoreOptions& options, int rank_on_host,
               const std::optional<std::string>& offloading_gpu) {
    const std::vector<std::string> offers = collectives().Agree("create", [&] {
      std::vector<std::string> names = options.devices;
      if (offloading_gpu) names = {*offloading_gpu};
      if (names.empty()) names = DefaultDevices(rank_on_host, workers());
      GpuSet::CheckNames(names);
      gpus().Open(names, /*exclusive=*/!offloading_gpu || !options.devices.empty());
      if (workers() > 1 || names.size() > 1) gpus().platform().LoadCollectives();
      std::size_t room = options.memory_limit.value_or(kNoLimit);
      if (offloading_gpu) {
        ring_.offload =
            std::make_unique<Offload>(gpus().named()[0], workers(), options.memory_limit);
        AddPlace(ring_.offload->memory().pool().shared_from_this(), {});
      }
      for (const std::shared_ptr<Gpu>& gpu : gpus().named()) {
        gpu->LoadKernels();
        const Member& member = ring_.members.emplace_back(gpu, options.memory_limit);
        AddPlace(member.memory->pool().shared_from_this(), gpu->device());
        room = std::min(room, gpu->TotalBytes());
      }
      return fmt::format("{} {} {:d}", names.size(), room, gpus().emulated());
    });

    ring_.starts = {0};
    for (const std::string& offer : offers) {
      int count = 0;
      std::size_t room = 0;
      bool emulated = false;
      std::istringstream(offer) >> count >> room >> emulated;
      if (emulated != gpus().emulated()) {
        throw Error(ErrorCode::kFailedPrecondition,
                    "ranks disagree: some have real GPUs and some emulated ones. Use one kind.");
      }
      ring_.starts.push_back(ring_.starts.back() + count);
      most_block_bytes_ = std::min(most_block_bytes_, MostBlockBytes(room));
    }
    ring_.first = ring_.starts[rank()];
    if (ring_.size() > 1) Connect(ring_, gpus().platform(), session(), collectives());
    if (gpus().emulated() && rank() == 0) {
      Log().info("the devices are emulated in host memory: results hold, timings do not");
    }
    return ring_.size();
  }

  // Works out who owns what, and makes this worker's shards.
  DeviceKey Place(const NewKey& new_key, Partition& partition,
                  const std::shared_ptr<ControlBlock<Announcement>>& control, std::size_t index) {
    gpus().Find(new_key.value, 0);
    DeviceKey key;
    key.name = new_key.name;
    key.dtype = new_key.value.dtype;
    key.size = new_key.value.size();
    // One that keeps nothing must not change who owns later keys, and with that their sums' order.
    Partition alone(ring_.size());
    const bool keeps_nothing = !new_key.keeps_value && !IsTrainable(key.dtype);
    key.slices = (keeps_nothing ? alone : partition).Place(key.size, DTypeSize(key.dtype));
    least_block_bytes_ = std::max(least_block_bytes_, BlockBytes(alone, 1, most_block_bytes_));
    key.control = control;
    key.index = index;
    for (const Slice& slice : key.slices) {
      const auto gpu = static_cast<std::size_t>(slice.owner - ring_.first);
      if (gpu >= ring_.members.size()) continue;
      NewKey on_host = new_key;
      on_host.dealt_width = 0;  // Rows are cut anywhere here, so no state can go by them.
      if (!offloads()) {
        Pool& pool = ring_.members[gpu].memory->pool();
        key.own.push_back({gpu, slice, MakeShard(pool, on_host, slice)});
        continue;
      }
      on_host.holds_average = false;
      on_host.keeps_value |= IsTrainable(key.dtype);  // See Offload::Record.
      Shard shard = MakeShard(ring_.offload->memory().pool(), on_host, slice);
      // In the key's own dtype, as DistributedDataParallel's is, so 16 bits cross the bus.
      if (new_key.holds_average || (IsTrainable(key.dtype) && !new_key.keeps_value))
        shard.MakeRoomForAverage(key.dtype);
      key.own.push_back({gpu, slice, std::move(shard)});
    }
    return key;
  }

  void AddNotes(std::vector<DeviceKey>& keys, std::span<const NewKey> new_keys) {
    const auto notes = Offload::MakeNotes(keys.size(), ring_.members[0].memory->pool());
    for (DeviceKey& key : keys) {
      for (DeviceKey::Own& own : key.own) {
        own.notes = notes[key.index];
        own.notes.only_steps_write = !new_keys[key.index].keeps_value;
      }
    }
  }

  std::size_t BlockBytesFor(const Partition& partition) const {
    if (!ring_.has_buckets()) return 0;
    return std::max(least_block_bytes_, BlockBytes(partition, growth_, most_block_bytes_));
  }

  // Having a block at hand makes a shortage a refusal, where in a round it would fail the store.
  void ReserveBlock(std::size_t bytes) {
    if (bytes == 0 || (bytes <= block_bytes_ && !trimmed_)) return;
    if (bytes > block_bytes_) FreeCache();
    for (const Member& member : ring_.members)
      member.memory->Reserve(std::max(bytes, block_bytes_));
    if (offloads())
      ring_.offload->memory().Reserve(std::max(bytes, block_bytes_) / ring_.size(), 2);
    block_bytes_ = std::max(bytes, block_bytes_);
    trimmed_ = false;
  }

  std::size_t FreeCache() {
    trimmed_ = true;
    std::size_t bytes = offloads() ? ring_.offload->memory().Trim() : 0;
    for (const Member& member : ring_.members) bytes += member.memory->Trim();
    return bytes;
  }

  // Through the host, so that no GPU ever holds a whole key.
  void FillValues(const std::vector<DeviceKey>& keys, std::span<const NewKey> new_keys) {
    std::vector<std::size_t> sizes;
    for (const NewKey& key : new_keys) {
      if (key.initializer)
        BuildValue(keys[sizes.size()], *key.initializer, {key.dealt_rows(), key.dealt_width});
      sizes.push_back(key.initializer || !key.keeps_value ? 0 : key.value.bytes());
    }
    const auto read = [&](const Collectives::Part& part, void* window) {
      gpus().Read(new_keys[part.block].value, part.offset, window, part.size);
    };
    const auto write = [&](const Collectives::Part& part, const void* window) {
      const std::size_t width = DTypeSize(keys[part.block].dtype);
      for (const DeviceKey::Own& own : keys[part.block].own) {
        const std::size_t begin = std::max(part.offset, own.slice.begin * width);
        const std::size_t end = std::min(part.offset + part.size, own.slice.end() * width);
        if (begin >= end) continue;
        Stream& side = *ring_.members[own.gpu].side;
        side.Copy(own.shard.value() + begin - (own.slice.begin * width),
                  static_cast<const std::byte*>(window) + begin - part.offset, end - begin);
        side.Synchronize();
      }
    };
    collectives().Broadcast("init", sizes, read, write);
  }

  void BuildValue(const DeviceKey& key, const Initializer& initializer, DealtShape dealt) {
    for (const DeviceKey::Own& own : key.own) {
      Upload(*ring_.members[own.gpu].side, own.shard.value(), own.slice.size, DTypeSize(key.dtype),
             [&](std::size_t first, std::size_t count, void* window) {
               Generate(initializer, key.dtype, own.slice.begin + first, count, window, dealt);
             });
    }
  }

  // Adds to a shortage what would fit instead.
  Error Advise(const Error& error, std::vector<KeyCost> costs) const {
    if (error.code() != ErrorCode::kResourceExhausted || ring_.offload) return error;
    std::size_t room = kNoLimit;
    bool limited = false;
    for (const Member& member : ring_.members) {
      const Pool& pool = member.memory->pool();
      const MemoryUsage usage = pool.Usage();
      room = std::min(room, usage.total - usage.gradients + pool.FreeBytes());
      limited |= pool.limit().has_value();
    }
    std::size_t needed = 0;
    for (const KeyCost& key : costs) needed += key.BytesOf(key.size);
    const std::optional<int> count = GpusToFit(costs, ring_.size(), room, most_block_bytes_);
    for (KeyCost& key : costs) key = key.WithRoomForAdam();
    const int for_adam = GpusToFit(costs, ring_.size(), room, most_block_bytes_).value_or(0);
    std::string more;
    if (count) {
      more = fmt::format("on {} such GPUs{}, or ", *count,
                         for_adam > *count ? fmt::format(" ({} with Adam's state)", for_adam) : "");
    }
    return MakeError(error.code(),
                     "{} The keys and their state need {} in all. They would fit {}in host memory "
                     "with the \"local\" backend{}.",
                     error.what(), FormatBytes(needed), more,
                     limited ? " and no memory_limit" : "");
  }

  void FreeKeys(bool /*last*/) override {
    for (DeviceKey& key : keys_) {
      key.control->Abandon();
      key.own.clear();
    }
    peers_->Leave(keys_);
    keys_.clear();
    rows_.Clear();
    for (const Member& member : ring_.members) {
      if (member.aborted) member.aborted->FreeOnGpu();
    }
    FreeCache();
  }

  const std::shared_ptr<Pool> records_;  // Host memory, for the schedule and for rows.
  Ring ring_;
  std::size_t most_block_bytes_ = kNoLimit;
  std::size_t least_block_bytes_ = 0;
  std::size_t block_bytes_ = 0;
  bool trimmed_ = false;  // So the GPUs may have no block.
  std::size_t growth_ = 1;
  std::vector<KeyCost> costs_;  // By key.
  Partition partition_;
  std::deque<DeviceKey> keys_;
  DeviceRows rows_;
  const std::unique_ptr<Peers> peers_;
  DeviceExchange exchange_;
};

}  // namespace

std::shared_ptr<Backend> MakeDeviceBackend(const StoreOptions& options) {
  CheckHostOptions("device", options);
  return MakeDeviceBackendOver(JoinOnOneHost(options, "device"), options);
}

std::shared_ptr<Backend> MakeDeviceBackendOver(ControlPlane control, const StoreOptions& options) {
  return std::make_shared<DeviceBackend>(std::move(control), options, std::nullopt);
}

std::shared_ptr<Backend> MakeOffloadBackend(const StoreOptions& options, const std::string& gpu) {
  return std::make_shared<DeviceBackend>(JoinOnOneHost(options, "local"), options, gpu);
}

}  // namespace gradkv
