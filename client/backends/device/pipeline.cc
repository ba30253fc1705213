#include "client/backends/device/pipeline.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "common/core/tensor.h"
#include "common/optim/optimizer.h"
#include "common/trace/trace.h"

namespace gradkv {
namespace {

// Enough to keep the GPUs fed, and too few to fill the driver's queue, which would block. A
// stream-ordered call has no such limit, as the caller's own launches have none.
constexpr std::size_t kMostRunning = 8;

// The driver blocks once a stream has about 40 offloaded buckets waiting. A step that stays under
// that on both streams lets the next forward pass be queued at once.
constexpr std::size_t kBucketsInPlace = 64;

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

// No rule can come between the sum and the gather, and the result is as wide as the sum.
bool AllReduces(const auto& run) {
  return run.task.reduces() && run.task.gathers() && !IsTrainable(run.dtype) &&
         WireSize(WireOf(run.dtype)) == DTypeSize(run.dtype);
}

// It updates the caller's one copy of the weights with the average that its owners hold.
bool StepsByAverage(const Job& job) {
  const Placement& placement = PlacementOf(job);
  return job.task.decision.action == Decision::Action::kApplyHeld && placement.outs.size() == 1 &&
         placement.host_outs.empty();
}

// Null unless the job's caller can be ordered by stream.
CallEnds* EndsOf(const Job& job) {
  if (job.operation == nullptr) return nullptr;
  std::optional<CallEnds>& ends = job.operation->call->ends;
  return ends ? &*ends : nullptr;
}

bool IsStreamOrdered(const auto& current) {
  return std::ranges::all_of(current.bucket.keys,
                             [&](std::size_t key) { return EndsOf(current.run->jobs[key]); });
}

// The keys whose last bucket this is.
std::span<const std::size_t> KeysEndingIn(const Bucket& bucket) {
  return std::span(bucket.keys).first(bucket.keys.size() - (bucket.last_key_goes_on ? 1 : 0));
}

// Their operations.
std::vector<Operation*> EndingIn(const auto& current) {
  std::vector<Operation*> operations;
  for (const std::size_t key : KeysEndingIn(current.bucket)) {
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
  const DType dtype = jobs[0].key->dtype;
  const bool offloaded = ring_.offload && jobs[0].task.runs_pass() && IsTrainable(dtype);
  auto run = std::make_shared<Run>(Run{jobs[0].task, dtype, block_bytes, offloaded, {}});
  run->jobs = std::move(jobs);
  run->in_place =
      offloaded && !ring_.communicator && std::ranges::all_of(run->jobs, StepsByAverage);
  std::vector<std::span<const Slice>> slices;
  std::size_t elements = 0;
  for (const Job& job : run->jobs) {
    slices.emplace_back(job.key->slices);
    elements += job.key->size;
    run->work.push_back(StartRound(job, offloaded));
    run->carries |= offloaded && job.task.holds() && job.task.decision.carry != 0;
  }
  run->element_bytes =
      run->carries ? sizeof(float) + DTypeSize(dtype) : BucketBytesPerElement(dtype);
  std::size_t most_column = block_bytes / ring_.size() / run->element_bytes;
  if (run->in_place) most_column = std::max(most_column, elements / kBucketsInPlace);
  if (!ring_.has_buckets()) most_column = std::numeric_limits<std::size_t>::max();
  for (Bucket& bucket : PlanBuckets(slices, ring_.size(), most_column, UpdateLaunch::kCapacity)) {
    waiting_.push_back({run, std::move(bucket)});
  }
}

std::vector<Pipeline::Work> Pipeline::StartRound(const Job& job, bool offloaded) const {
  std::vector<Work> works(ring_.members.size());
  for (DeviceKey::Own& own : job.key->own) {
    Work& work = works[own.gpu];
    Pass& pass = work.pass;
    pass.value = own.shard.value();
    if (!job.task.runs_pass()) continue;

    const std::size_t offset = own.slice.begin * DTypeSize(job.key->dtype);
    const Optimizer& optimizer = job.operation->transfer.optimizer;
    pass = own.shard.BeginRound(job.key->name, job.task.decision, optimizer, ring_.workers())
               .value_or(pass);
    if (pass.num_gradients > 0) {
      if (!offloaded) work.gradient = pass.gradients[0];
    } else if (!job.task.reduces() || !ring_.has_buckets()) {
      work.gradient = At(PlacementOf(job).gradients[own.gpu], offset);
    } else {
      pass.gradient_dtype = DType::kFloat32;
    }
    work.notes = &own.notes;
    if (!job.operation->call->options.training_step) continue;
    const auto weights = std::ranges::find(PlacementOf(job).outs, own.gpu, &Placement::Out::gpu);
    work.weights = At(weights->data, offset);
    if (offloaded) continue;
    pass.weights = work.weights;
    if (pass.value == nullptr) pass.value = Advance(weights->data, offset);
  }
  return works;
}

bool Pipeline::Issue(std::vector<Operation*>& issued) {
  bool worked = false;
  for (; !waiting_.empty(); worked = true) {
    BucketRun& current = waiting_.front();
    if (current.next == Phase::kPack && !MayStart(current)) break;
    if (ring_.communicator && !ring_.communicator->Ready()) break;
    if (!ring_.has_buckets()) {
      Start(current);
      UpdateInPlace(current);
      MarkGradientsRead(current);
      End(current, issued);
    } else if (current.next == Phase::kPack) {
      Start(current);
      Pack(current);
      current.next = Phase::kUpdate;
    } else if (current.next == Phase::kUpdate) {
      Update(current);
      current.next = Phase::kUnpack;
    } else {
      Unpack(current);
      End(current, issued);
    }
  }
  return worked;
}

bool Pipeline::MayStart(const BucketRun& current) const {
  // A bucket that keeps its block must give it back before another is taken.
  const auto holds = [](const BucketRun& earlier) { return !earlier.held.empty(); };
  return (running_.size() < kMostRunning || IsStreamOrdered(current)) &&
         std::ranges::none_of(running_, holds);
}

bool Pipeline::awaited() const {
  return !waiting_.empty() || (!running_.empty() && !running_.back().stream_ordered);
}

void Pipeline::Start(BucketRun& current) {
  // An earlier job of one of its keys may still be queued on the other stream.
  const bool joins = std::ranges::any_of(current.bucket.keys, [&](std::size_t key) {
    return current.run->jobs[key].key->last_bucket > std::max(joined_, ended());
  });
  if (joins) joined_ = issued_;
  for (Member& member : ring_.members) {
    Stream* const stream = member.streams[issued_ % 2].get();
    if (joins) {
      Stream& other = *member.streams[(issued_ + 1) % 2];
      const std::shared_ptr<Event> theirs = other.Record();
      other.Wait(*stream->Record());
      stream->Wait(*theirs);
    }
    const Fence* last = nullptr;
    for (const std::size_t key : current.bucket.keys) {
      const Fence* const fence = PlacementOf(current.run->jobs[key]).fence.get();
      if (fence != nullptr && fence != std::exchange(last, fence))
        fence->Order(member.gpu.get(), *stream);
    }
    if (ring_.has_buckets() && !current.run->in_place)
      current.held.push_back(member.memory->Borrow(current.run->block_bytes, stream));
    current.blocks.push_back({stream, current.held.empty() ? nullptr : current.held.back().data()});
  }
}

template <typename Visitor>
void Pipeline::ForEachPiece(const BucketRun& current, const Visitor& visit) {
  const bool writes_weights = current.next != Phase::kPack && current.run->task.decision.updates();
  for (std::size_t gpu = 0; gpu < current.blocks.size(); ++gpu) {
    Stream& stream = *current.blocks[gpu].stream;
    const AbortFlag* const aborted = ring_.members[gpu].aborted.get();
    const bool guarded = aborted != nullptr && writes_weights && IsStreamOrdered(current);
    launcher_.Target(stream, guarded ? aborted->Queue(stream) : nullptr);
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
  if (!run.task.reduces()) return;
  MarkGradientsRead(current);
  if (!ring_.communicator || current.bucket.column == 0) return;
  if (AllReduces(run)) {
    span.emplace(trace::Kind::kSum, About(current), "all-reduce");
    ring_.communicator->AllReduce(current.blocks, current.bucket.column, WireOf(run.dtype));
  } else {
    span.emplace(trace::Kind::kSum, About(current), "reduce-scatter");
    ring_.communicator->ReduceScatter(current.blocks, current.bucket.column, WireOf(run.dtype));
  }
}

void Pipeline::Update(BucketRun& current) {
  const Run& run = *current.run;
  std::optional<trace::Span> span(std::in_place, KindOfPass(current), About(current));
  run.offloaded ? UpdateOnHost(current) : UpdateOnGpus(current);
  if (!run.task.reduces()) MarkGradientsRead(current);
  if (!run.task.gathers() || AllReduces(run) || !ring_.communicator || current.bucket.column == 0)
    return;
  std::vector<Communicator::Member> results = current.blocks;
  for (std::size_t gpu = 0; gpu < results.size(); ++gpu)
    results[gpu].buffer = Results(current, gpu);
  span.emplace(trace::Kind::kSend, About(current), "all-gather");
  ring_.communicator->AllGather(results, current.bucket.column * DTypeSize(run.dtype));
}

void Pipeline::UpdateOnGpus(const BucketRun& current) {
  const Run& run = *current.run;
  const std::size_t width = DTypeSize(run.dtype);
  ForEachPiece(current, [&](std::size_t gpu, const Bucket::Piece& piece) {
    if (!run.task.runs_pass() || !Owns(gpu, piece)) return;
    const Pass& pass = run.work[piece.key][gpu].pass;
    const void* const sum = GradientOf(current, gpu, piece);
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
}

void Pipeline::UpdateOnHost(BucketRun& current) {
  const Run& run = *current.run;
  Stream& stream = *current.blocks[0].stream;
  if (key_begun_) stream.Wait(*std::exchange(key_begun_, nullptr));
  ForEachPiece(current, [&](std::size_t gpu, const Bucket::Piece& piece) {
    if (!Owns(gpu, piece)) return;
    const Work& work = run.work[piece.key][gpu];
    const bool has_result = run.task.gathers() || run.task.holds();
    current.parts.push_back({&piece, &work.pass, work.notes, work.weights,
                             GradientOf(current, gpu, piece),
                             has_result ? ResultOf(current, gpu, piece) : nullptr});
  });
  if (run.task.holds()) {
    Offload::MakeAverages(current.parts, run.carries, stream, launcher_);
  } else {
    Offload::FetchEdits(current.parts, launcher_);
  }
  if (current.bucket.last_key_goes_on) key_begun_ = stream.Record();
  if (run.task.holds()) {
    Offload::KeepAverages(current.parts, stream, launcher_);
  } else {
    ring_.offload->Update(current.parts, run.block_bytes / ring_.size(), stream);
  }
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
  if (current.parts.empty()) return;
  if (const Offload::Part& first = current.parts.front();
      first.weights && first.piece->in_slice > 0) {
    current.blocks[0].stream->Wait(*ring_.members[0].streams[(issued_ + 1) % 2]->Record());
  }
  Offload::TakeDigests(current.parts, launcher_);
}

// With one GPU each piece is a whole key.
void Pipeline::UpdateInPlace(BucketRun& current) {
  const trace::Span span(KindOfPass(current), About(current));
  const Run& run = *current.run;
  ForEachPiece(current, [&](std::size_t gpu, const Bucket::Piece& piece) {
    const Placement& placement = PlacementOf(run.jobs[piece.key]);
    const Pass& pass = run.work[piece.key][gpu].pass;
    const void* const gradient = run.work[piece.key][gpu].gradient;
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

void Pipeline::MarkGradientsRead(const BucketRun& current) {
  for (std::size_t gpu = 0; gpu < current.blocks.size(); ++gpu) {
    const CallEnds* last = nullptr;
    for (const std::size_t key : current.bucket.keys) {
      CallEnds* const ends = EndsOf(current.run->jobs[key]);
      if (ends == nullptr || ends == std::exchange(last, ends)) continue;
      ends->gradients.Add(ring_.members[gpu].gpu.get(), current.blocks[gpu].stream->Record());
    }
  }
}

void Pipeline::End(BucketRun& current, std::vector<Operation*>& issued) {
  for (std::size_t gpu = 0; gpu < current.blocks.size(); ++gpu) {
    const Member& member = ring_.members[gpu];
    Stream* const stream = current.blocks[gpu].stream;
    if (!current.held.empty() && current.host_copies.empty()) {
      member.memory->Return(std::move(current.held[gpu]), stream);
    }
    const std::shared_ptr<Event>& end = current.ends.emplace_back(stream->Record());
    const CallEnds* last = nullptr;
    for (const std::size_t key : current.bucket.keys) {
      const Job& job = current.run->jobs[key];
      CallEnds* const ends = EndsOf(job);
      if (ends == nullptr) continue;
      ends->entries[job.operation->position].Add(member.gpu.get(), end);
      if (ends != std::exchange(last, ends)) ends->all.Add(member.gpu.get(), end);
    }
  }
  if (current.host_copies.empty()) current.held.clear();
  ++issued_;
  for (const std::size_t key : KeysEndingIn(current.bucket)) {
    current.run->jobs[key].key->last_bucket = issued_;
  }
  std::ranges::copy(EndingIn(current), std::back_inserter(issued));
  current.stream_ordered = IsStreamOrdered(current);
  running_.push_back(std::move(current));
  waiting_.pop_front();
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
  key_begun_.reset();
}

bool Pipeline::Owns(std::size_t gpu, const Bucket::Piece& piece) const {
  return piece.owner == ring_.first + static_cast<int>(gpu);
}

const void* Pipeline::GradientOf(const BucketRun& current, std::size_t gpu,
                                 const Bucket::Piece& piece) const {
  if (current.run->task.reduces()) return SumOf(current, gpu, piece);
  const Work& work = current.run->work[piece.key][gpu];
  return At(work.gradient, piece.in_slice * DTypeSize(work.pass.gradient_dtype));
}

std::byte* Pipeline::SumOf(const BucketRun& current, std::size_t gpu,
                           const Bucket::Piece& piece) const {
  const std::size_t element = (piece.owner * current.bucket.column) + piece.in_column;
  return Advance(current.blocks[gpu].buffer, element * WireSize(WireOf(current.run->dtype)));
}

// The results replace the sums, or else follow them in the block.
std::byte* Pipeline::Results(const BucketRun& current, std::size_t gpu) const {
  const std::size_t before = current.run->element_bytes - DTypeSize(current.run->dtype);
  return Advance(current.blocks[gpu].buffer, ring_.size() * current.bucket.column * before);
}

std::byte* Pipeline::ResultOf(const BucketRun& current, std::size_t gpu,
                              const Bucket::Piece& piece) const {
  const std::size_t width = DTypeSize(current.run->dtype);
  if (current.run->in_place)
    return Advance(PlacementOf(current.run->jobs[piece.key]).outs[0].data, piece.in_key * width);
  const std::size_t element = (piece.owner * current.bucket.column) + piece.in_column;
  return Results(current, gpu) + (element * width);
}

}  // namespace gradkv
