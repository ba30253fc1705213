#include "client/backends/distributed/host_ring.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <utility>

#include "client/backends/device/connect.h"
#include "client/backends/device/watchdog.h"
#include "common/core/error.h"
#include "common/core/log.h"
#include "common/core/tensor.h"
#include "common/engine/footprint.h"
#include "common/trace/trace.h"

namespace gradkv {
namespace {

// Null unless all the keys are on it, and it can run collectives.
std::shared_ptr<Gpu> OnlyGpuOf(GpuSet& gpus, std::span<const NewKey> keys) try {
  const Gpu* const first = gpus.Find(keys.front().value, 0);
  const auto there = [&](const NewKey& key) {
    return key.devices.size() == 1 && gpus.Find(key.value, 0) == first;
  };
  if (first == nullptr || gpus.named().size() > 1 || !std::ranges::all_of(keys, there)) return {};
  std::shared_ptr<Gpu> gpu = gpus.Share(first);
  gpus.platform().LoadCollectives();
  gpu->LoadKernels();
  return gpu;
} catch (const Error& error) {
  Log().warn("each GPU will send whole gradients to the host: {}", error.what());
  return nullptr;
}

}  // namespace

std::unique_ptr<HostRing> HostRing::Form(Session& session, GpuSet& gpus,
                                         std::span<const NewKey> keys,
                                         std::optional<std::size_t> limit) {
  Collectives host(session, session.group());
  const std::shared_ptr<Gpu> gpu = OnlyGpuOf(gpus, keys);
  const std::vector<std::string> uuids = host.AllGather("init", gpu ? NcclIdentity(*gpu) : "");
  const std::set distinct(uuids.begin(), uuids.end());
  if (distinct.size() < uuids.size() || distinct.contains("")) return nullptr;
  return std::make_unique<HostRing>(session, gpus, host, gpu, limit);
}

HostRing::HostRing(Session& session, GpuSet& gpus, Collectives host,
                   const std::shared_ptr<Gpu>& gpu, std::optional<std::size_t> limit)
    : session_(session), gpus_(gpus), host_(host) {
  ring_.members.emplace_back(gpu, limit);
  ring_.starts.resize(session.group().size() + 1);
  std::iota(ring_.starts.begin(), ring_.starts.end(), 0);
  ring_.first = session.group().rank();
  const std::size_t room = std::min(gpu->TotalBytes(), limit.value_or(gpu->TotalBytes()));
  most_block_bytes_ = std::numeric_limits<std::size_t>::max();
  for (const std::string& theirs : host_.AllGather("init", std::to_string(room))) {
    most_block_bytes_ = std::min(most_block_bytes_, MostBlockBytes(std::stoull(theirs)));
  }
  Connect(ring_, gpus.platform(), session, host_);
  watchdog_ = StartWatchdog(session.group(), ring_);
}

void HostRing::Reserve(std::span<const LocalKey> keys, std::span<const NewKey> new_keys,
                       KeyId first, Pool& host_pool) {
  keys_.resize(first);
  for (const LocalKey& local : keys) {
    const std::size_t width = DTypeSize(local.dtype);
    Key& key = keys_.emplace_back(Key{local.dtype});
    if (!new_keys[local.index].holds_average) continue;
    for (const LocalKey::Part& part : local.parts) {
      key.slices.push_back({part.owner, part.offset / width, part.bytes / width});
      if (part.owner != ring_.first) continue;
      key.own = key.slices.back();
      key.pinned =
          std::make_shared<PinnedBuffer>(host_pool, *member().gpu, key.own.size * sizeof(float));
    }
  }
  Partition sums(ring_.size());
  for (const Key& key : keys_) {
    if (!key.slices.empty()) sums.Place(key.slices.back().end(), sizeof(float));
  }
  reserved_block_bytes_ = BlockBytes(sums, 1, most_block_bytes_);
  if (reserved_block_bytes_ > block_bytes_) member().memory->Trim();
  member().memory->Reserve(reserved_block_bytes_);
}

bool HostRing::Takes(const Request& request) {
  const auto suits = [&](const Tensors& tensors) {
    return tensors.size() == 1 && gpus_.Find(tensors.front(), 0) == member().gpu.get();
  };
  const bool reduces = request.options.stage == Stage::kReduce;
  std::string call = reduces ? "reduce" : "apply";
  bool suited = true;
  for (const Transfer& transfer : request.transfers) {
    call += ' ' + std::to_string(transfer.key);
    suited &= transfer.key < keys_.size() && !keys_[transfer.key].slices.empty() &&
              (transfer.gradients.empty() || suits(transfer.gradients)) &&
              (reduces ? transfer.outs.empty() : suits(transfer.outs));
  }
  const std::vector<std::string> calls = host_.AllGather("a step", suited ? call : "");
  return std::ranges::count(calls, call) == std::ssize(calls);
}

Attachments HostRing::NewStagings(const Request& request) const {
  Attachments attachments;
  for (const Transfer& transfer : request.transfers) {
    auto staging = std::make_unique<Staging>();
    staging->scattered = true;
    staging->pinned = keys_[transfer.key].pinned;
    attachments.push_back(std::move(staging));
  }
  return attachments;
}

Attachments HostRing::Scatter(const Request& request, Fence& gradients_read) {
  Attachments attachments = NewStagings(request);
  ForEachBucket(request, [&](const Turn& turn) {
    const trace::Span span(trace::Kind::kSum, {}, "reduce-scatter");
    Stream& stream = *turn.block.stream;
    for (const Bucket::Piece& piece : turn.bucket.pieces) {
      const Tensors& given = request.transfers[turn.positions[piece.key]].gradients;
      const void* const gradient =
          given.empty() ? nullptr : Advance(given[0].data, piece.in_key * DTypeSize(turn.dtype));
      launcher_.AddToWire(turn.At(piece, sizeof(float)), gradient, piece.size, turn.dtype);
    }
    launcher_.Flush();
    gradients_read.Add(member().gpu.get(), stream.Record());
    ring_.communicator->ReduceScatter({&turn.block, 1}, turn.bucket.column, Wire::kFloat32);
    Await();
    for (const Bucket::Piece& piece : turn.bucket.pieces) {
      if (piece.owner != ring_.first) continue;
      auto& staging = static_cast<Staging&>(*attachments[turn.positions[piece.key]]);
      stream.Copy(staging.pinned->data() + (piece.in_slice * sizeof(float)),
                  turn.At(piece, sizeof(float)), piece.size * sizeof(float));
    }
    const std::shared_ptr<Event> end = stream.Record();
    for (const std::size_t key : turn.bucket.keys) {
      static_cast<Staging&>(*attachments[turn.positions[key]]).copying.push_back(end);
    }
  });
  return attachments;
}

// The servers start from the script's weights, so a relay needs its part of those.
Attachments HostRing::StageWeights(const Request& request) {
  Attachments attachments = NewStagings(request);
  const std::shared_ptr<const Fence> fence = gpus_.RecordFence(request);
  for (std::size_t i = 0; i < attachments.size(); ++i) {
    const Key& key = keys_[request.transfers[i].key];
    if (!key.pinned) continue;
    const std::size_t width = DTypeSize(key.dtype);
    auto& staging = static_cast<Staging&>(*attachments[i]);
    staging.fence = fence;
    staging.downloads.push_back({member().gpu.get(), key.pinned->data(),
                                 Advance(request.transfers[i].outs[0].data, key.own.begin * width),
                                 key.own.size * width});
  }
  return attachments;
}

void HostRing::Gather(const Request& request) {
  std::vector<std::shared_ptr<Event>> ends;
  ForEachBucket(request, [&](const Turn& turn) {
    const trace::Span span(trace::Kind::kSend, {}, "all-gather");
    const std::size_t width = DTypeSize(turn.dtype);
    for (const Bucket::Piece& piece : turn.bucket.pieces) {
      if (piece.owner != ring_.first) continue;
      const Key& key = keys_[request.transfers[turn.positions[piece.key]].key];
      turn.block.stream->Copy(turn.At(piece, width), key.pinned->data() + (piece.in_slice * width),
                              piece.size * width);
    }
    ring_.communicator->AllGather({&turn.block, 1}, turn.bucket.column * width);
    Await();
    launcher_.Target(*turn.block.stream, member().aborted->Queue(*turn.block.stream));
    for (const Bucket::Piece& piece : turn.bucket.pieces) {
      void* const weights = request.transfers[turn.positions[piece.key]].outs[0].data;
      launcher_.AddCopy(Advance(weights, piece.in_key * width), turn.At(piece, width),
                        piece.size * width);
    }
    launcher_.Flush();
    ends.push_back(turn.block.stream->Record());
  });
  Await([&] { return std::ranges::all_of(ends, &Event::Done); });
  Await();  // A collective that has failed ends too.
}

std::byte* HostRing::Turn::At(const Bucket::Piece& piece, std::size_t width) const {
  return Advance(block.buffer, ((piece.owner * bucket.column) + piece.in_column) * width);
}

void HostRing::ForEachBucket(const Request& request,
                             const std::function<void(const Turn&)>& issue) try {
  std::map<DType, std::vector<std::size_t>> by_dtype;
  for (std::size_t i = 0; i < request.transfers.size(); ++i) {
    by_dtype[keys_[request.transfers[i].key].dtype].push_back(i);
  }
  const std::shared_ptr<const Fence> fence = gpus_.RecordFence(request);
  for (const auto& [dtype, positions] : by_dtype) {
    std::vector<std::span<const Slice>> slices;
    for (const std::size_t i : positions)
      slices.emplace_back(keys_[request.transfers[i].key].slices);
    const std::size_t most_column = block_bytes_ / ring_.size() / sizeof(float);
    for (const Bucket& bucket : PlanBuckets(slices, ring_.size(), most_column, slices.size())) {
      if (bucket.column == 0) continue;
      Stream* const stream = member().streams[turns_++ % 2].get();
      fence->Order(member().gpu.get(), *stream);
      Buffer block = member().memory->Borrow(block_bytes_, stream);
      launcher_.Target(*stream);
      issue({bucket, dtype, positions, {stream, block.data()}});
      member().memory->Return(std::move(block), stream);
    }
  }
} catch (const Error& error) {
  Halt();
  session_.Fail(error);
}

void HostRing::Await(const std::function<bool()>& reached) try {
  const auto stalls = [this] {
    const auto others = session_.group().PeersBehind(1, [](int /*rank*/) { return 0U; });
    return std::vector{Stall{"a collective", {}, "the GPU of " + NameRanks(others)}};
  };
  session_.Wait(
      {[&] { return ring_.communicator->Ready() && (!reached || reached()); }, stalls, true});
} catch (const Error& error) {
  Halt();  // Or freeing a block would wait for a lost peer.
  session_.Fail(error);
}

void HostRing::Halt() noexcept {
  const std::array streams{member().streams[0].get(), member().streams[1].get()};
  if (!session_.group().failed()) Quiesce(streams);  // A peer may still need this GPU's part.
  ring_.Abort();
  Quiesce(streams);
}

}  // namespace gradkv
