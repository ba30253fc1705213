#include "client/backends/device/pipeline.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "common/core/tensor.h"
#include "common/trace/trace.h"

namespace gradkv {
namespace {

// Enough to keep the GPUs fed, and too few to fill the driver's queue, which would block.
constexpr std::size_t kMostRunning = 8;

const Placement& PlacementOf(const Job& job) {
  static const Placement nothing;
  return job.operation == nullptr ? nothing
                                  : static_cast<const Placement&>(*job.operation->attachment);
}

const void* At(const void* data, std::size_t bytes) {
  return data == nullptr ? nullptr : static_cast<const std::byte*>(data) + bytes;
}

// The bucket's first key stands for all.
trace::Subject About(const auto& current) {
  if (!trace::On()) return {};
  const Job& job = current.run->jobs[current.bucket.keys.front()];
  std::size_t elements = 0;
  for (const Bucket::Piece& piece : current.bucket.pieces) elements += piece.size;
  return {elements * DTypeSize(current.run->dtype), job.key->name,
          job.operation == nullptr ? 0 : job.operation->round, current.bucket.keys.size()};
}

trace::Kind KindOfPass(const auto& current) {
  const Job& job = current.run->jobs[current.bucket.keys.front()];
  if (!job.task.runs_pass()) return trace::Kind::kCopy;
  const bool sums =
      job.task.holds() || std::holds_alternative<Sum>(job.operation->transfer.optimizer);
  return sums ? trace::Kind::kSum : trace::Kind::kUpdate;
}

// The operations whose last bucket this is.
std::vector<Operation*> EndingIn(const auto& current) {
  const std::vector<std::size_t>& keys = current.bucket.keys;
  std::vector<Operation*> operations;
  for (const std::size_t key :
       std::span(keys).first(keys.size() - (current.bucket.last_key_goes_on ? 1 : 0))) {
    if (Operation* const operation = current.run->jobs[key].operation)
      operations.push_back(operation);
  }
  return operations;
}

}  // namespace

void Pipeline::Add(std::vector<Job> jobs, std::size_t block_bytes) {
  for (auto first = jobs.begin(); first != jobs.end();) {
    const auto kind = [](const Job& job) {
      return std::tuple(job.task.decision.action, job.task.gathers(), job.key->dtype);
    };
    const auto alike = [&, wanted = kind(*first)](const Job& job) { return kind(job) == wanted; };
    const auto last = std::stable_partition(first, jobs.end(), alike);
    AddRun({first, last}, block_bytes);
    first = last;
  }
}

void Pipeline::AddRun(std::vector<Job> jobs, std::size_t block_bytes) {
  auto run = std::make_shared<Run>(Run{jobs[0].task, jobs[0].key->dtype, block_bytes, {}, {}});
  run->jobs = std::move(jobs);
  std::vector<std::span<const Slice>> slices;
  for (const Job& job : run->jobs) {
    slices.emplace_back(job.key->slices);
    run->work.push_back(StartRound(job));
  }
  const std::size_t most_column =
      ring_.communicator ? block_bytes / ring_.size() / BucketBytesPerElement(run->dtype)
                         : std::numeric_limits<std::size_t>::max();
  for (Bucket& bucket : PlanBuckets(slices, ring_.size(), most_column, UpdateLaunch::kCapacity)) {
    waiting_.push_back({run, std::move(bucket)});
  }
}

std::vector<Pipeline::Work> Pipeline::StartRound(const Job& job) const {
  std::vector<Work> work(ring_.members.size());
  for (DeviceKey::Own& own : job.key->own) {
    auto& [pass, gradient] = work[own.gpu];
    pass.value = own.shard.value();
    if (!job.task.runs_pass()) continue;

    const CallOptions& options = job.operation->call->options;
    const std::size_t offset = own.slice.begin * DTypeSize(job.key->dtype);
    pass = own.shard
               .BeginRound(job.key->name, job.task.decision, job.operation->transfer.optimizer,
                           ring_.workers())
               .value_or(pass);
    if (pass.num_gradients > 0) {
      gradient = pass.gradients[0];
    } else if (!job.task.reduces() || !ring_.communicator) {
      gradient = At(PlacementOf(job).gradients[own.gpu], offset);
    } else {
      pass.gradient_dtype = DType::kFloat32;
    }
    if (options.training_step) {
      const auto weights = std::ranges::find(PlacementOf(job).outs, own.gpu, &Placement::Out::gpu);
      pass.weights = At(weights->data, offset);
      if (pass.value == nullptr) pass.value = Advance(weights->data, offset);
    }
  }
  return work;
}

bool Pipeline::Issue() {
  bool worked = false;
  for (; !waiting_.empty(); worked = true) {
    BucketRun& current = waiting_.front();
    if (current.next == Phase::kPack && !MayStart(current)) break;
    if (ring_.communicator && !ring_.communicator->Ready()) break;
    if (!ring_.communicator) {
      Start(current);
      UpdateInPlace(current);
      End(current);
    } else if (current.next == Phase::kPack) {
      Start(current);
      Pack(current);
      current.next = Phase::kUpdate;
    } else if (current.next == Phase::kUpdate) {
      Update(current);
      current.next = Phase::kUnpack;
    } else {
      Unpack(current);
      End(current);
    }
  }
  return worked;
}

bool Pipeline::MayStart(const BucketRun& current) const {
  // A peer may pull a round whose update is still queued here, on the other stream.
  const auto updates = [](const BucketRun& earlier) { return earlier.run->task.runs_pass(); };
  if (!current.run->task.runs_pass() && std::ranges::any_of(running_, updates)) return false;

  // A bucket that keeps its block must give it back before another is taken.
  const auto holds = [](const BucketRun& earlier) { return !earlier.held.empty(); };
  return running_.size() < kMostRunning && std::ranges::none_of(running_, holds);
}

void Pipeline::Start(BucketRun& current) {
  for (Member& member : ring_.members) {
    Stream* const stream = member.streams[issued_ % member.streams.size()].get();
    const Fence* last = nullptr;
    for (const std::size_t key : current.bucket.keys) {
      const Fence* const fence = PlacementOf(current.run->jobs[key]).fence.get();
      if (fence != nullptr && fence != std::exchange(last, fence))
        fence->Order(member.gpu.get(), *stream);
    }
    if (ring_.communicator)
      current.held.push_back(member.memory->Borrow(current.run->block_bytes, stream));
    current.blocks.push_back({stream, current.held.empty() ? nullptr : current.held.back().data()});
  }
}

template <typename Visitor>
void Pipeline::ForEachPiece(const BucketRun& current, const Visitor& visit) {
  for (std::size_t gpu = 0; gpu < current.blocks.size(); ++gpu) {
    launcher_.Target(*current.blocks[gpu].stream);
    for (const Bucket::Piece& piece : current.bucket.pieces) visit(gpu, piece);
    launcher_.Flush();
  }
}

void Pipeline::Pack(const BucketRun& current) {
  const Run& run = *current.run;
  const std::size_t width = DTypeSize(run.dtype);
  std::optional<trace::Span> span(std::in_place, trace::Kind::kCopy, About(current), "pack");
  ForEachPiece(current, [&](std::size_t gpu, const Bucket::Piece& piece) {
    if (run.task.reduces()) {
      const void* const gradient = PlacementOf(run.jobs[piece.key]).gradients[gpu];
      launcher_.AddToWire(SumOf(current, gpu, piece), At(gradient, piece.in_key * width),
                          piece.size, run.dtype);
    } else if (!run.task.runs_pass() && Owns(gpu, piece)) {
      launcher_.AddCopy(ResultOf(current, gpu, piece),
                        At(run.work[piece.key][gpu].pass.value, piece.in_slice * width),
                        piece.size * width);
    }
  });
  if (run.task.reduces() && current.bucket.column > 0) {
    span.emplace(trace::Kind::kSum, About(current), "reduce-scatter");
    ring_.communicator->ReduceScatter(current.blocks, current.bucket.column, WireOf(run.dtype));
  }
}

void Pipeline::Update(const BucketRun& current) {
  const Run& run = *current.run;
  const std::size_t width = DTypeSize(run.dtype);
  std::optional<trace::Span> span(std::in_place, KindOfPass(current), About(current));
  ForEachPiece(current, [&](std::size_t gpu, const Bucket::Piece& piece) {
    if (!run.task.runs_pass() || !Owns(gpu, piece)) return;
    const auto& [pass, gradient] = run.work[piece.key][gpu];
    const void* const sum = run.task.reduces()
                                ? SumOf(current, gpu, piece)
                                : At(gradient, piece.in_slice * DTypeSize(pass.gradient_dtype));
    void* const result = run.task.gathers() ? ResultOf(current, gpu, piece) : nullptr;
    if (run.task.holds()) {  // The average is in fp32, and what is gathered in the key's dtype.
      launcher_.AddUpdate(pass, piece.in_slice, piece.size, sum, nullptr);
      const void* const average = At(pass.value, piece.in_slice * sizeof(float));
      if (result != nullptr) launcher_.AddFromWire(result, average, piece.size, run.dtype);
      return;
    }
    if (IsTrainable(run.dtype))
      return launcher_.AddUpdate(pass, piece.in_slice, piece.size, sum, result);
    launcher_.AddFromWire(Advance(pass.value, piece.in_slice * width), sum, piece.size, run.dtype);
    if (result != nullptr) launcher_.AddFromWire(result, sum, piece.size, run.dtype);
  });
  if (!run.task.gathers() || current.bucket.column == 0) return;
  std::vector<Communicator::Member> results = current.blocks;
  for (std::size_t gpu = 0; gpu < results.size(); ++gpu)
    results[gpu].buffer = Results(current, gpu);
  span.emplace(trace::Kind::kSend, About(current), "all-gather");
  ring_.communicator->AllGather(results, current.bucket.column * width);
}

void Pipeline::Unpack(BucketRun& current) {
  const trace::Span span(trace::Kind::kCopy, About(current), "unpack");
  const std::size_t width = DTypeSize(current.run->dtype);
  ForEachPiece(current, [&](std::size_t gpu, const Bucket::Piece& piece) {
    const Placement& placement = PlacementOf(current.run->jobs[piece.key]);
    const void* const result = ResultOf(current, gpu, piece);
    const std::size_t offset = piece.in_key * width;
    for (const Placement::Out& out : placement.outs) {
      if (out.gpu == gpu) launcher_.AddCopy(Advance(out.data, offset), result, piece.size * width);
    }
    for (void* const out : placement.host_outs) {
      if (gpu == 0)
        current.host_copies.push_back({Advance(out, offset), result, piece.size * width});
    }
  });
}

// With one GPU each piece is a whole key.
void Pipeline::UpdateInPlace(BucketRun& current) {
  const trace::Span span(KindOfPass(current), About(current));
  const Run& run = *current.run;
  ForEachPiece(current, [&](std::size_t gpu, const Bucket::Piece& piece) {
    const Placement& placement = PlacementOf(run.jobs[piece.key]);
    const auto& [pass, gradient] = run.work[piece.key][gpu];
    const std::size_t bytes = piece.size * DTypeSize(run.dtype);
    std::span outs = placement.outs;
    const void* result = pass.value;
    if (run.task.holds()) {
      launcher_.AddUpdate(pass, 0, piece.size, gradient, nullptr);
      for (const auto& out : outs) launcher_.AddFromWire(out.data, result, piece.size, run.dtype);
      outs = {};
    } else if (run.task.runs_pass() && IsTrainable(run.dtype)) {
      launcher_.AddUpdate(pass, 0, piece.size, gradient, outs.empty() ? nullptr : outs[0].data);
      outs = outs.subspan(outs.empty() ? 0 : 1);
    } else if (run.task.reduces()) {
      result = gradient;  // The value is written by the same launch.
      launcher_.AddCopy(pass.value, result, bytes);
    }
    for (const Placement::Out& out : outs) launcher_.AddCopy(out.data, result, bytes);
    for (void* const out : placement.host_outs)
      current.host_copies.push_back({out, pass.value, bytes});
  });
}

void Pipeline::End(BucketRun& current) {
  for (std::size_t gpu = 0; gpu < current.blocks.size(); ++gpu) {
    Stream* const stream = current.blocks[gpu].stream;
    if (!current.held.empty() && current.host_copies.empty()) {
      ring_.members[gpu].memory->Return(std::move(current.held[gpu]), stream);
    }
    current.ends.push_back(stream->Record());
  }
  if (current.host_copies.empty()) current.held.clear();
  for (const Operation* const operation : EndingIn(current)) ++operation->call->issued;
  running_.push_back(std::move(current));
  waiting_.pop_front();
  ++issued_;
}

bool Pipeline::Reap(std::vector<Operation*>& finished) {
  bool worked = false;
  for (; !running_.empty(); running_.pop_front(), worked = true) {
    BucketRun& current = running_.front();
    while (!current.ends.empty() && current.ends.back()->Done()) current.ends.pop_back();
    // A collective that has failed may end too, with nothing in its buffers. Ready throws then.
    if (ring_.communicator) ring_.communicator->Ready();
    if (!current.ends.empty()) break;

    Stream& side = *ring_.members[0].side;
    for (const auto& [to, from, bytes] : current.host_copies) side.Copy(to, from, bytes);
    if (!current.host_copies.empty()) side.Synchronize();
    for (std::size_t gpu = 0; gpu < current.held.size(); ++gpu) {
      ring_.members[gpu].memory->Return(std::move(current.held[gpu]), current.blocks[gpu].stream);
    }
    std::ranges::copy(EndingIn(current), std::back_inserter(finished));
  }
  return worked;
}

void Pipeline::Clear() {
  waiting_.clear();
  running_.clear();
}

bool Pipeline::Owns(std::size_t gpu, const Bucket::Piece& piece) const {
  return piece.owner == ring_.first + static_cast<int>(gpu);
}

std::byte* Pipeline::SumOf(const BucketRun& current, std::size_t gpu,
                           const Bucket::Piece& piece) const {
  const std::size_t element = (piece.owner * current.bucket.column) + piece.in_column;
  return Advance(current.blocks[gpu].buffer, element * WireSize(WireOf(current.run->dtype)));
}

// The results replace the sums. If they are narrower, they follow them in the block.
std::byte* Pipeline::Results(const BucketRun& current, std::size_t gpu) const {
  const std::size_t before =
      BucketBytesPerElement(current.run->dtype) - DTypeSize(current.run->dtype);
  return Advance(current.blocks[gpu].buffer, ring_.size() * current.bucket.column * before);
}

std::byte* Pipeline::ResultOf(const BucketRun& current, std::size_t gpu,
                              const Bucket::Piece& piece) const {
  const std::size_t element = (piece.owner * current.bucket.column) + piece.in_column;
  return Results(current, gpu) + (element * DTypeSize(current.run->dtype));
}

}  // namespace gradkv
