#include "client/backends/device/device_backend.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <sstream>
#include <utility>

#include "client/backends/device/device_exchange.h"
#include "client/backends/host/host_backend.h"
#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/log.h"
#include "common/core/tensor.h"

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

class DeviceBackend final : public HostBackend {
 public:
  explicit DeviceBackend(const StoreOptions& options)
      : HostBackend(options, "device"),
        records_(std::make_shared<Pool>("host", group().heap(), std::nullopt)),
        desks_(*records_, heap(), 1),
        partition_(FormRing(options)),
        exchange_(group(), session().queue(), keys_, ring_, desks_) {
    session().Attach(exchange_);
  }

  void Init(std::span<const NewKey> new_keys) override {
    Partition partition = partition_;
    std::vector<DeviceKey> keys;
    std::shared_ptr<Board<Announcement>> board;
    std::size_t block_bytes = 0;
    const std::vector<std::string> addresses = collectives().Agree("init", [&] {
      board = std::make_shared<Board<Announcement>>(*records_, heap(), new_keys.size());
      try {
        for (const NewKey& key : new_keys)
          keys.push_back(Place(key, partition, board, keys.size()));
        block_bytes = ReserveBlock(partition, new_keys);
      } catch (const Error& error) {
        throw Advise(error, stored_bytes_ + BytesToStore(new_keys));
      }
      return board->address();
    });
    try {
      board->Join(addresses);
      FillValues(keys, new_keys);
      {
        const std::scoped_lock lock(submit_mu());
        const auto pause = session().Pause();
        partition_ = std::move(partition);
        stored_bytes_ += BytesToStore(new_keys);
        block_bytes_ = block_bytes;
        exchange_.set_block_bytes(block_bytes);
        session().queue().AddLanes(keys.size());
        std::ranges::move(keys, std::back_inserter(keys_));
      }
      collectives().Barrier("init");  // From here on a peer may need this worker for these keys.
    } catch (const Error& error) {
      session().Fail(error);
    }
  }

  void ChooseRule(std::span<const KeyId> keys, const Optimizer& optimizer) override {
    std::size_t needed = stored_bytes_;
    const auto shards = [&] {
      needed = stored_bytes_;
      std::vector<Shard*> own;
      for (const KeyId id : keys) {
        DeviceKey& key = keys_[id];
        needed += key.size * (Shard::BytesPerElement(key.dtype, optimizer) - key.bytes_per_element);
        for (DeviceKey::Own& part : key.own) own.push_back(&part.shard);
      }
      return own;
    };
    ResetShards(keys, optimizer, shards, [&](const Error& error) { return Advise(error, needed); });
    const auto pause = session().Pause();
    stored_bytes_ = needed;
    for (const KeyId id : keys) {
      keys_[id].bytes_per_element = Shard::BytesPerElement(keys_[id].dtype, optimizer);
    }
  }

  std::shared_ptr<Pending> Submit(Request request) override {
    session().Enter();
    session().MakeRoomFor(request);
    const std::scoped_lock lock(submit_mu());
    session().Enter();  // The keys may have gone since.
    Attachments attachments;
    try {
      attachments = PlaceTensors(request, keys_, ring_, gpus());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kResourceExhausted || request.kind != Request::Kind::kPush)
        throw;
      throw MakeError(error.code(), "{} push copies its gradients, and pushpull does not.",
                      error.what());
    }
    return session().Submit(std::move(request), std::move(attachments));
  }

  std::size_t Trim() override {
    std::size_t bytes = 0;
    for (const Member& member : ring_.members) bytes += member.memory->Trim();
    return bytes;
  }

 private:
  // Collective. Opens the GPUs, numbers them, and returns how many there are in all.
  int FormRing(const StoreOptions& options) {
    desks_.Abandon();  // The others read it to the end.
    const std::vector<std::string> offers = collectives().Agree("create", [&] {
      const std::vector<std::string> names = options.devices.empty()
                                                 ? DefaultDevices(group().rank(), group().size())
                                                 : options.devices;
      GpuSet::CheckNames(names);
      gpus().Open(names);
      if (group().size() > 1 || names.size() > 1) gpus().platform().LoadCollectives();
      std::size_t room = options.memory_limit.value_or(kNoLimit);
      for (const std::shared_ptr<Gpu>& gpu : gpus().named()) {
        gpu->LoadKernels();
        const Member& member = ring_.members.emplace_back(gpu, options.memory_limit);
        AddPlace(member.memory->pool().shared_from_this(), gpu->device());
        room = std::min(room, gpu->TotalBytes());
      }
      return fmt::format("{} {} {} {:d}", desks_.address(), names.size(), room, gpus().emulated());
    });

    std::vector<std::string> addresses;
    ring_.starts = {0};
    for (const std::string& offer : offers) {
      int count = 0;
      std::size_t room = 0;
      bool emulated = false;
      std::istringstream(offer) >> addresses.emplace_back() >> count >> room >> emulated;
      if (emulated != gpus().emulated()) {
        throw Error(ErrorCode::kFailedPrecondition,
                    "ranks disagree: some have real GPUs and some emulated ones. Use one kind.");
      }
      ring_.starts.push_back(ring_.starts.back() + count);
      most_block_bytes_ = std::min(most_block_bytes_, MostBlockBytes(room));
    }
    ring_.first = ring_.starts[group().rank()];
    desks_.Join(addresses);
    if (ring_.size() > 1) Connect();
    if (gpus().emulated() && group().rank() == 0) {
      Log().info("the devices are emulated in host memory: results hold, timings do not");
    }
    return ring_.size();
  }

  void Connect() try {
    Platform& platform = gpus().platform();
    const std::string id = collectives().AllGather(
        "create", group().rank() == 0 ? platform.NewCommunicatorId() : "")[0];
    ring_.communicator = platform.Connect(id, gpus().named(), ring_.first, ring_.size());
    const auto stalls = [this] {
      Stall stall{.what = "the start of NCCL", .missing = {}};
      for (int rank = 0; rank < group().size(); ++rank) {
        if (rank != group().rank()) stall.missing.push_back(rank);
      }
      return std::vector{stall};
    };
    session().Wait({.reached = [this] { return ring_.communicator->Ready(); },
                    .stalls = stalls,
                    .polled = true});
    collectives().Barrier("create");
  } catch (const Error& error) {
    session().Fail(error);
  }

  // Works out who owns what, and makes this worker's shards.
  DeviceKey Place(const NewKey& new_key, Partition& partition,
                  const std::shared_ptr<Board<Announcement>>& board, std::size_t index) {
    gpus().Find(new_key.value, 0);
    DeviceKey key;
    key.name = new_key.name;
    key.dtype = new_key.value.dtype;
    key.size = new_key.value.size();
    key.bytes_per_element = Shard::BytesPerElement(key.dtype, new_key.optimizer);
    key.slices = partition.Place(key.size, DTypeSize(key.dtype));
    key.board = board;
    key.index = index;
    for (const Slice& slice : key.slices) {
      const auto gpu = static_cast<std::size_t>(slice.owner - ring_.first);
      if (gpu >= ring_.members.size()) continue;
      Pool& pool = ring_.members[gpu].memory->pool();
      key.own.push_back({gpu, slice, Shard(pool, key.dtype, slice.size, new_key.optimizer)});
    }
    return key;
  }

  // A block is as large as all the keys need, within its bounds. Taking one now makes a shortage
  // a refusal, where in a round it would fail the store.
  std::size_t ReserveBlock(const Partition& partition, std::span<const NewKey> new_keys) {
    if (!ring_.communicator) return 0;
    for (const NewKey& key : new_keys) {
      const DType dtype = key.value.dtype;
      growth_ = std::max(growth_, BucketBytesPerElement(dtype) / DTypeSize(dtype));
    }
    const std::size_t owners = partition.bytes_by_owner().size();
    const std::size_t wanted = owners * std::ranges::max(partition.bytes_by_owner()) * growth_;
    const std::size_t least = owners * kPieceAlignment * sizeof(double);
    const std::size_t bytes = std::max(least, std::min(std::bit_ceil(wanted), most_block_bytes_));
    const auto pause = session().Pause();
    for (const Member& member : ring_.members) {
      if (bytes != block_bytes_) member.memory->Trim();
      Stream* const stream = member.streams[0].get();
      member.memory->Return(member.memory->Borrow(bytes, stream), stream);
    }
    return bytes;
  }

  // Through the host, so that no GPU ever holds a whole key.
  void FillValues(const std::vector<DeviceKey>& keys, std::span<const NewKey> new_keys) {
    std::vector<std::size_t> sizes;
    for (const NewKey& key : new_keys) sizes.push_back(key.value.bytes());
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

  static std::size_t BytesToStore(std::span<const NewKey> keys) {
    std::size_t bytes = 0;
    for (const NewKey& key : keys) {
      bytes += key.value.size() * Shard::BytesPerElement(key.value.dtype, key.optimizer);
    }
    return bytes;
  }

  // Adds to a shortage what would fit instead.
  Error Advise(const Error& error, std::size_t needed) const {
    if (error.code() != ErrorCode::kResourceExhausted) return error;
    std::size_t room = kNoLimit;
    for (const Member& member : ring_.members) {
      const Pool& pool = member.memory->pool();
      const MemoryUsage usage = pool.Usage();
      room = std::min(room, usage.total - usage.gradients + pool.FreeBytes());
    }
    room -= std::min(room, most_block_bytes_);
    const std::string more =
        room == 0 ? ""
                  : fmt::format("on {} such GPUs, or ",
                                std::max<std::size_t>(CeilDiv(needed, room), ring_.size() + 1));
    return MakeError(
        error.code(),
        "{} The keys and their state need {} in all, and {} would fit on the store's {} "
        "GPU{}. They would fit {}in host memory with the \"local\" backend.",
        error.what(), FormatBytes(needed), FormatBytes(room * ring_.size()), ring_.size(),
        ring_.size() == 1 ? "" : "s", more);
  }

  void FreeKeys(bool /*last*/) override {
    for (const DeviceKey& key : keys_) key.board->Abandon();
    keys_.clear();
    Trim();
  }

  const std::shared_ptr<Pool> records_;  // The schedule's host memory.
  Desks desks_;
  Ring ring_;
  std::size_t most_block_bytes_ = kNoLimit;
  std::size_t block_bytes_ = 0;
  std::size_t growth_ = 1;        // The most that a key's bytes grow in a bucket.
  std::size_t stored_bytes_ = 0;  // Values and state, on all GPUs.
  Partition partition_;
  std::deque<DeviceKey> keys_;
  DeviceExchange exchange_;
};

}  // namespace

// Near the 25 MiB of DistributedDataParallel's buckets. It has not been tuned on GPUs.
std::size_t MostBlockBytes(std::size_t room) { return std::min(room / 16, std::size_t{32} << 20); }

std::shared_ptr<Backend> MakeDeviceBackend(const StoreOptions& options) {
  CheckHostOptions("device", options);
  return std::make_shared<DeviceBackend>(options);
}

}  // namespace gradkv
