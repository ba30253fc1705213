#include "client/runtime/runtime_backend.h"

#include <spdlog/fmt/ranges.h>

#include <deque>
#include <exception>
#include <utility>

#include "client/runtime/shm/fork_snapshot.h"
#include "common/core/error.h"
#include "common/core/tensor.h"

namespace gradkv {
namespace {

// The copies of the keys' earlier pushes may be all that is in the way of `push`.
template <typename Push>
std::shared_ptr<Pending> WithRoomForCopies(Session& session, const std::vector<KeyId>& keys,
                                           const Push& push) {
  try {
    return push();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kResourceExhausted || session.group().failed()) throw;
  }
  session.Drain(keys);
  return push();
}

}  // namespace

void CheckHostOptions(std::string_view backend, const StoreOptions& options) {
  const auto refuse = [backend](std::string_view option) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    R"({} is for the "distributed" backend, and this store is {}. Leave it out.)",
                    option, Quote(backend));
  };
  if (!options.servers.empty()) refuse("servers");
  if (options.staleness) refuse("staleness");
  if (options.host_sum) refuse("host_sum");
  if (options.colocate) refuse("colocate");
  if (options.mode != "sync") refuse(fmt::format("mode={}", Quote(options.mode)));
  if (!options.compression.empty() || options.compression_threshold) refuse("compression");
  GpuSet::CheckNames(options.devices);
}

Shard MakeShard(Pool& pool, const NewKey& key, const Slice& slice, Buffer value) {
  std::optional<Buffer> given;
  if (value || !key.keeps_value) given = std::move(value);
  return {pool,
          key.value.dtype,
          slice.size,
          key.optimizer,
          {slice.begin, key.holds_average, key.is_state, key.dealt_width},
          std::move(given)};
}

RuntimeBackend::RuntimeBackend(const StoreOptions& options,
                               std::unique_ptr<Coordinator> coordinator)
    : session_(std::make_shared<Session>(options, std::move(coordinator))),
      collectives_(*session_) {}

void RuntimeBackend::AddPlace(std::shared_ptr<Pool> pool, Device device) {
  const Gpu* const gpu =
      device.kind == Device::Kind::kHost ? nullptr : gpus_.Find({.shape = {}, .device = device}, 0);
  group().ShareUsage(*pool, gpu == nullptr ? "" : gpu->uuid());
  places_.push_back({std::move(pool), device});
}

void RuntimeBackend::AdmitKeys(std::size_t count, const std::function<void()>& keep) {
  const std::scoped_lock lock(submit_mu_);
  const auto pause = session_->Pause();
  keep();
  session_->queue().AddLanes(count);
}

std::vector<std::string> RuntimeBackend::AllGather(std::string_view call,
                                                   std::string_view message) {
  session_->Enter();
  DropForkSnapshot();
  return collectives_.AllGather(call, message);
}

std::unique_lock<std::mutex> RuntimeBackend::LockOpen() {
  std::unique_lock lock(submit_mu_);
  session_->Enter();
  return lock;
}

std::vector<Shard::State> RuntimeBackend::ReserveState(std::span<const KeyId> keys,
                                                       const Optimizer& optimizer) try {
  ReserveForRounds();
  const auto pause = session_->Pause();
  std::vector<Shard::State> reserved;
  for (const Shard* const shard : ShardsOf(keys)) reserved.push_back(shard->Reserve(optimizer));
  return reserved;
} catch (const Error& error) {
  throw ExplainRule(error, keys, optimizer);
}

void RuntimeBackend::SetRule(std::span<const KeyId> keys, const Optimizer& optimizer,
                             RuleChange change) {
  std::vector<Shard::State> reserved;
  const auto reserve = [&] {
    const auto lock = LockOpen();
    reserved = ReserveState(keys, optimizer);
    return "";
  };
  if (change == RuleChange::kExtend) {
    reserve();
  } else {
    session_->Drain({keys.begin(), keys.end()});
    collectives_.Agree("set_optimizer", reserve);
  }
  const std::scoped_lock lock(submit_mu_);
  const auto pause = session_->Pause();
  auto next = reserved.begin();
  for (Shard* const shard : ShardsOf(keys)) {
    change == RuleChange::kExtend ? shard->Extend(std::move(*next++))
                                  : shard->Reset(optimizer, std::move(*next++));
  }
}

std::shared_ptr<Pending> RuntimeBackend::TrySubmit(Request& request) {
  const auto lock = LockOpen();
  ReserveForRounds();
  Attachments attachments = Attach(request);
  return session_->Submit(std::move(request), std::move(attachments));
}

std::shared_ptr<Pending> RuntimeBackend::Submit(Request request) {
  session_->Enter();
  DropForkSnapshot();
  session_->MakeRoomFor(request);
  if (request.kind != Request::Kind::kPush) return TrySubmit(request);
  std::vector<KeyId> keys;
  for (const Transfer& transfer : request.transfers) keys.push_back(transfer.key);
  return WithRoomForCopies(*session_, keys, [&] { return TrySubmit(request); });
}

void RuntimeBackend::GiveAgreedOnce(Request& request, bool everyone) const {
  if (request.options.stage != Stage::kApplyAgreed) return;
  request.options.stage = Stage::kWhole;
  const Coordinator& coordinator = session_->coordinator();
  for (Transfer& transfer : request.transfers) {
    const bool gives =
        everyone || std::cmp_equal(transfer.key % coordinator.size(), coordinator.rank());
    Tensors& gradients = transfer.gradients;
    gradients = gives && !gradients.empty() ? Tensors(gradients.front()) : Tensors();
  }
}

std::shared_ptr<Pending> RuntimeBackend::PushRows(const RowRequest& request) {
  session_->Enter();
  const PlacedRows placed(request, gpus_);
  const Request queued = RowStager::Describe(request, placed.ids.size());
  session_->MakeRoomFor(queued);
  try {
    return WithRoomForCopies(*session_, {request.key}, [&] {
      const auto lock = LockOpen();
      return session_->Submit(queued, row_stager_.Stage(request, placed.rows(), RowPool(), gpus_));
    });
  } catch (const Error& error) {
    if (request.overwrites) session_->Fail(error);  // The others are in the middle of it.
    throw;
  }
}

void RuntimeBackend::PullRows(std::span<const RowRequest> requests) {
  session_->Enter();
  std::deque<PlacedRows> placed;
  std::vector<RowRead> reads;
  std::vector<std::pair<const RowRequest*, Tensor>> staged;
  for (const RowRequest& request : requests) {
    const Rows rows = placed.emplace_back(request, gpus_).rows();
    session_->Settle(request.key);
    std::size_t bytes = 0;
    for (const TensorView& out : request.rows) bytes += out.bytes();
    if (bytes == 0) continue;
    void* out = request.rows.front().data;
    if (request.rows.size() > 1 || request.rows.front().device.kind != Device::Kind::kHost) {
      out = staged
                .emplace_back(&request,
                              NewHostTensor({static_cast<std::int64_t>(bytes)}, DType::kUInt8))
                .second.data;
    }
    reads.push_back({request, rows, bytes, out});
  }
  if (!reads.empty()) ReadRows(reads);
  for (const auto& [request, all] : staged) {
    std::size_t offset = 0;
    for (const TensorView& out : request->rows) {
      gpus_.Write(out, 0, Advance(all.data, offset), out.bytes());
      offset += out.bytes();
    }
  }
}

void RuntimeBackend::Drain() {
  session_->Enter();
  session_->Drain(session_->queue().BusyKeys());
}

std::vector<KeyProgress> RuntimeBackend::Progress(std::span<const KeyId> keys) {
  const auto lock = LockOpen();
  const auto pause = session_->Pause();
  std::vector<KeyProgress> progress(keys.size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    for (const Shard* const shard : ShardsOf(keys.subspan(i, 1)))
      progress[i].Add(shard->progress());
  }
  return progress;
}

void RuntimeBackend::Broadcast(std::span<const Entry> entries) {
  std::vector<std::size_t> sizes;
  collectives_.Agree("broadcast", [&] {
    for (const Entry& entry : entries) {
      sizes.push_back(entry.value.front().bytes());
      gpus_.Find(entry.value.front(), 0);
      for (const TensorView& out : entry.out) gpus_.Find(out, 0);
    }
    return "";
  });
  const auto read = [&](const Collectives::Part& part, void* window) {
    gpus_.Read(entries[part.block].value.front(), part.offset, window, part.size);
  };
  const auto write = [&](const Collectives::Part& part, const void* window) {
    const Entry& entry = entries[part.block];
    for (const TensorView& out : entry.out) {
      if (leads() && out.data == entry.value.front().data) continue;
      gpus_.Write(out, part.offset, window, part.size);
    }
  };
  collectives_.Broadcast("broadcast", sizes, read, write);
}

Tensor RuntimeBackend::Empty(const Shape& shape, DType dtype, std::string_view place) {
  if (const auto lock = LockOpen()) ReserveForRounds();
  std::vector<std::string> names;
  for (const auto& [pool, device] : places_) {
    names.push_back(pool->Usage().place);
    if (!place.empty() && place != names.back()) continue;
    Tensor tensor{{.dtype = dtype, .shape = shape, .device = device}, nullptr};
    Buffer buffer = pool->Allocate(tensor.bytes(), Purpose::kGradients);
    tensor.data = buffer.data();
    tensor.owner = ShareWithUser(std::move(buffer));
    if (heap().Locate(tensor.data, tensor.bytes()) != 0) tensor.owner = SnapshotAtFork(tensor);
    return tensor;
  }
  throw MakeError(ErrorCode::kInvalidArgument, "empty: this worker keeps no memory on {}. Use {}.",
                  Quote(place), fmt::join(names, " or "));
}

std::map<int, std::vector<MemoryUsage>> RuntimeBackend::Usage() {
  std::map<int, std::vector<MemoryUsage>> by_rank;
  for (int rank = 0; rank < group().size(); ++rank) {
    by_rank[group().JobRank(rank)] = group().UsageOf(rank);
  }
  // Shared memory has no lock, so it may show a change half made.
  std::ranges::transform(places_, by_rank[session_->coordinator().rank()].begin(),
                         [](const Place& place) { return place.pool->Usage(); });
  return by_rank;
}

void RuntimeBackend::ResetPeak() {
  for (const Place& place : places_) place.pool->ResetPeak();
}

void RuntimeBackend::Close(bool haste) {
  std::exception_ptr lost;
  try {
    session_->Close(haste);
  } catch (const Error&) {
    lost = std::current_exception();
  }
  const std::scoped_lock lock(submit_mu_);
  DropForkSnapshot();
  row_stager_.Clear();
  FreeKeys(/*last=*/std::ssize(group().Departed()) == group().size());
  if (lost) std::rethrow_exception(lost);
}

}  // namespace gradkv
