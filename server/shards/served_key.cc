#include "server/shards/served_key.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "common/core/hash.h"
#include "common/core/tensor.h"
#include "common/engine/footprint.h"
#include "common/engine/initializer.h"
#include "common/engine/row_wise.h"
#include "common/kernels/cpu/convert.h"
#include "common/kernels/cpu/fused_pass.h"
#include "common/kernels/cpu/two_bit.h"
#include "common/optim/optimizer.h"
#include "common/trace/trace.h"
#include "proto/contract.h"
#include "proto/convert.h"
#include "server/shards/rounding.h"

// NOLINTBEGIN(*-unchecked-optional-access): every chunk has its shard from the constructor on.
namespace gradkv::server {
namespace {

using v1::Part;
using v1::Result;
using wire::Malformed;

// A 16-bit key's slots have room for a host's unrounded sum.
std::size_t SlotBytes(DType dtype, std::size_t elements) {
  return RoundUp(elements * (IsTrainable(dtype) ? sizeof(float) : DTypeSize(dtype)), 64);
}

std::size_t CountChunks(const ServedKey::Layout& layout) {
  return wire::CountChunks(layout.elements, DTypeSize(layout.dtype));
}

void RaiseTo(std::atomic<std::uint64_t>& most, std::uint64_t value) {
  for (std::uint64_t seen = most; seen < value && !most.compare_exchange_weak(seen, value);) {
  }
}

}  // namespace

std::size_t ServedKey::RecordBytes(std::size_t chunks, std::size_t sources) {
  constexpr std::size_t kKeyBytes = sizeof(ServedKey) + 384;  // With its name, and malloc's own.
  return kKeyBytes + chunks * (sizeof(Chunk) + (sources * sizeof(LatestPush)));
}

std::size_t ServedKey::BytesNeeded(const Layout& layout, const Optimizer& rule,
                                   std::size_t sources) {
  return KeyCost{layout.elements, layout.dtype, rule, layout.holds_average}.BytesOf(
             layout.elements) +
         (layout.table ? 0 : sources * SlotBytes(layout.dtype, layout.elements)) +
         RecordBytes(CountChunks(layout), sources);
}

ServedKey::ServedKey(Layout layout, const Optimizer& rule, std::shared_ptr<Pool> pool,
                     std::shared_ptr<const Membership> members)
    : layout_(std::move(layout)),
      pool_(std::move(pool)),
      members_(std::move(members)),
      async_(members_->async()),
      narrow_(layout_.dtype == DType::kFloat32 ? members_->compression().narrow() : std::nullopt),
      records_(pool_->Allocate(RecordBytes(CountChunks(layout_), members_->sources().size()),
                               Purpose::kStaging)),
      arena_(records_.data(), records_.size()),
      pushes_(CountChunks(layout_) * members_->sources().size(), &arena_),
      chunks_(CountChunks(layout_), &arena_),
      rows_(*this, *pool_, *members_) {
  if (!layout_.table) ReserveSlots();
  const std::size_t sources = members_->sources().size();
  const std::size_t whole = wire::ChunkElements(DTypeSize(layout_.dtype));
  for (std::size_t index = 0; index < chunks_.size(); ++index) {
    Chunk& chunk = chunks_[index];
    chunk.index = index;
    chunk.size = std::min(whole, layout_.elements - (index * whole));
    chunk.rule = rule;
    chunk.shard.emplace(*pool_, layout_.dtype, chunk.size, rule,
                        Shard::Role{layout_.first_element + (index * whole), layout_.holds_average,
                                    layout_.is_state, layout_.dealt_width});
    chunk.pushes = std::span(pushes_).subspan(index * sources, sources);
  }
}

ServedKey::Chunk& ServedKey::Find(std::uint64_t index) {
  if (index >= chunks_.size()) throw Malformed("{} has no chunk {}", Quote(layout_.name), index);
  return chunks_[index];
}

std::size_t ServedKey::ValueBytes(const Chunk& chunk) const {
  return chunk.size * DTypeSize(layout_.dtype);
}

std::span<float> ServedKey::Floats(const Chunk& chunk) {
  return {reinterpret_cast<float*>(chunk.shard->value()), chunk.size};
}

void ServedKey::ReserveSlots() {
  const std::scoped_lock lock(slots_mu_);
  if (has_slots_) return;
  slots_ = pool_->Allocate(members_->sources().size() * SlotBytes(layout_.dtype, layout_.elements),
                           Purpose::kStaging);
  has_slots_ = true;
}

std::byte* ServedKey::Slot(const Chunk& chunk, std::size_t source) {
  try {
    if (!has_slots_) ReserveSlots();
  } catch (const Error&) {
    throw members_->NoRoomFor(fmt::format("whole gradients of {}", Quote(layout_.name)));
  }
  const std::size_t whole = SlotBytes(layout_.dtype, wire::ChunkElements(DTypeSize(layout_.dtype)));
  return slots_.data() + (chunk.index * chunk.pushes.size() * whole) +
         (source * SlotBytes(layout_.dtype, chunk.size));
}

const std::byte* ServedKey::Gradient(const Chunk& chunk, std::size_t source) {
  const LatestPush& latest = chunk.pushes[source];
  if (latest.gradient_at == 0) return Slot(chunk, source);
  const bool wide = latest.kind == Part::KIND_PUSH_FLOAT32;
  return members_->loans().Resolve(latest.rank, latest.gradient_at,
                                   wide ? chunk.size * sizeof(float) : ValueBytes(chunk));
}

// A value that was rounded for the wire stays rounded, so that all hosts get the same.
void ServedKey::PlaceValue(const Chunk& chunk, const LatestPush& latest,
                           server::Answer& answer) const {
  std::byte* const to = members_->loans().Resolve(latest.rank, latest.value_at, ValueBytes(chunk));
  const wire::Piece value = std::exchange(answer.value, {});
  if (value.bytes.size() < ValueBytes(chunk)) {
    Convert(value.bytes.data(), *narrow_, to, layout_.dtype, chunk.size);
  } else {
    std::memcpy(to, value.bytes.data(), value.bytes.size());
  }
  answer.placed = true;
}

// Until then it holds what another job left in that memory.
std::unique_lock<std::mutex> ServedKey::LockFilled(Chunk& chunk) const {
  std::unique_lock lock(chunk.mu);
  if (!chunk.filled) throw Malformed("{} has not been filled", Quote(layout_.name));
  return lock;
}

std::unique_lock<std::mutex> ServedKey::LockUnfilled(Chunk& chunk) const {
  std::unique_lock lock(chunk.mu);
  if (!chunk.filled) return lock;
  throw Malformed("it fills chunk {} of {} again", chunk.index, Quote(layout_.name));
}

void ServedKey::Fill(std::uint64_t index, wire::Payload& payload) {
  Chunk& chunk = Find(index);
  const auto lock = LockUnfilled(chunk);
  payload.CopyTo(chunk.shard->value(), ValueBytes(chunk));
  chunk.filled = true;
}

void ServedKey::Fill(std::uint64_t index, const Initializer& initializer,
                     std::uint64_t first_element, std::int64_t dealt_rows) {
  Validate(initializer, layout_.dtype);
  Chunk& chunk = Find(index);
  const auto lock = LockUnfilled(chunk);
  Generate(initializer, layout_.dtype, first_element, chunk.size, chunk.shard->value(),
           {std::max<std::int64_t>(dealt_rows, 0), layout_.dealt_width});
  chunk.filled = true;
}

void ServedKey::Take(int rank, const Part& part, std::span<const Optimizer> optimizers,
                     wire::Payload& payload, Answers& answers) {
  Chunk& chunk = Find(part.chunk());
  const auto hold = members_->loans().Hold();
  const auto lock = LockFilled(chunk);
  if (part.kind() == Part::KIND_PULL) return SendValue(chunk, rank, std::nullopt, answers);
  if (members_->elastic()) return TakeElastic(chunk, rank, part, optimizers, payload, answers);

  if (part.kind() == Part::KIND_WEIGHTS) {
    if (!chunk.awaits_weights || chunk.weights_source != rank) {
      throw Malformed("the weights of {} were not asked for", Quote(layout_.name));
    }
    TakeWeights(chunk, payload);
    chunk.awaits_weights = false;
    chunk.weights_source.reset();
    return CloseRound(chunk, answers);
  }

  if (part.optimizer() >= optimizers.size()) throw Malformed("a push has no optimizer");
  Accept(chunk, rank, part, optimizers[part.optimizer()], payload);
  if (async_) {
    ApplyAlone(chunk, members_->source_of(rank));
    ReleaseHeld(chunk, answers);
  } else if (chunk.arrivals.Arrive(part.round(), chunk.pushes.size())) {
    CloseRound(chunk, answers);
  }
}

void ServedKey::Accept(Chunk& chunk, int rank, const Part& part, const Optimizer& optimizer,
                       wire::Payload& payload) {
  const int source = members_->source_of(rank);
  LatestPush& latest = chunk.pushes[source];
  if (!members_->elastic() && (latest.open || part.round() != latest.round + 1)) {
    throw Malformed("it pushes {} after round {}{}", DescribeRound(layout_.name, part.round()),
                    latest.round, latest.open ? ", which is still open" : "");
  }
  const Stage stage = wire::Decode(part.stage());
  if ((async_ && stage != Stage::kWhole) ||
      (stage != Stage::kWhole && !IsTrainable(layout_.dtype)) ||
      (stage == Stage::kReduce && !layout_.holds_average) ||
      (stage == Stage::kApplyHeld && part.kind() != Part::KIND_PUSH_NOTHING)) {
    throw Malformed("{} takes no such part at stage {}", Quote(layout_.name), +part.stage());
  }
  if (stage != Stage::kReduce) CheckRule(chunk, optimizer);
  std::uint64_t lent = part.gradient_at();
  const bool copies = part.kind() != Part::KIND_PUSH_NOTHING && lent == 0;
  const trace::Span span(trace::Kind::kCopy,
                         {copies ? ValueBytes(chunk) : 0, layout_.name, part.round()});
  Part::Kind kind = part.kind();
  if (kind == Part::KIND_PUSH_COMPRESSED && members_->compression().Covers(layout_.dtype)) {
    thread_local std::vector<std::byte> packed;
    packed.resize(members_->compression().GradientBytes(chunk.size));
    if (copies) payload.CopyTo(packed.data(), packed.size());
    Expand(chunk, source,
           copies ? packed.data() : members_->loans().Resolve(rank, lent, packed.size()));
    kind = Part::KIND_PUSH;
    lent = 0;
  } else if (kind == Part::KIND_PUSH) {
    if (copies) payload.CopyTo(Slot(chunk, source), ValueBytes(chunk));
  } else if (kind == Part::KIND_PUSH_FLOAT32 && IsTrainable(layout_.dtype)) {
    if (copies) payload.CopyTo(Slot(chunk, source), chunk.size * sizeof(float));
  } else if (kind != Part::KIND_PUSH_NOTHING) {
    throw Malformed("{} takes no part of kind {}", Quote(layout_.name), +kind);
  }
  if (part.has_weights_hash() && !async_) {
    chunk.weights_source = rank;
    chunk.weights_hash = part.weights_hash();
  }
  latest = {optimizer,      part.round(), latest.version_seen, part.carry(), rank,
            kind,           stage,        part.wants_value(),  true,         lent,
            part.value_at()};
  last_push_ = Clock::now();
  ++open_pushes_;
}

void ServedKey::Expand(Chunk& chunk, std::size_t source, const std::byte* packed) {
  auto* const slot = reinterpret_cast<float*>(Slot(chunk, source));
  if (narrow_) return Convert(packed, *narrow_, slot, DType::kFloat32, chunk.size);
  DecodeTwoBit(packed, chunk.size, members_->compression().threshold(), slot);
}

bool ServedKey::Edited(const Chunk& chunk) const {
  if (chunk.sent_rounded && chunk.weights_hash == HashRounded(Floats(chunk), *narrow_)) {
    return false;
  }
  return chunk.weights_hash != HashBytes(chunk.shard->value(), ValueBytes(chunk));
}

void ServedKey::TakeWeights(Chunk& chunk, wire::Payload& payload) {
  if (!chunk.sent_rounded) return payload.CopyTo(chunk.shard->value(), ValueBytes(chunk));
  std::vector<float> edited(chunk.size);
  payload.CopyTo(edited.data(), ValueBytes(chunk));
  MergeEdits(Floats(chunk), *narrow_, edited);
}

void ServedKey::SendValue(Chunk& chunk, int rank, std::optional<DType> narrow, Answers& answers) {
  const int source = members_->source_of(rank);
  wire::Bytes value(chunk.shard->value(), ValueBytes(chunk));
  std::optional<wire::Piece> copy;
  const bool unrounded = narrow && !wire::StaysFinite(Floats(chunk), *narrow);
  if (narrow && !unrounded) {
    Convert(value.data(), layout_.dtype, Slot(chunk, source), *narrow, chunk.size);
    value = {Slot(chunk, source), chunk.size * DTypeSize(*narrow)};
    chunk.sent_rounded = true;
  } else if (async_ && !has_slots_) {  // A table's pull should not cost a table for each worker.
    copy = wire::Piece::Owning({reinterpret_cast<const char*>(value.data()), value.size()});
  } else if (async_) {
    std::memcpy(Slot(chunk, source), value.data(), value.size());
    value = {Slot(chunk, source), value.size()};
  }
  if (async_) chunk.pushes[source].version_seen = chunk.version;
  answers.push_back({rank, unrounded ? Result::KIND_UNROUNDED : Result::KIND_VALUE, layout_.id,
                     chunk.index, copy.value_or(wire::Piece{value, shared_from_this()})});
}

void ServedKey::SendAverage(Chunk& chunk, int rank, Answers& answers) {
  const std::byte* average = chunk.shard->Find(Array::kAverage);
  const bool unrounded =
      narrow_ &&
      !wire::StaysFinite({reinterpret_cast<const float*>(average), chunk.size}, *narrow_);
  const DType dtype = narrow_ && !unrounded ? *narrow_ : layout_.dtype;
  if (dtype != DType::kFloat32) {
    std::byte* const slot = Slot(chunk, members_->source_of(rank));
    Convert(std::exchange(average, slot), DType::kFloat32, slot, dtype, chunk.size);
  }
  answers.push_back({rank, unrounded ? Result::KIND_UNROUNDED : Result::KIND_VALUE, layout_.id,
                     chunk.index,
                     wire::Piece{{average, chunk.size * DTypeSize(dtype)}, shared_from_this()}});
}

void ServedKey::Answer(Chunk& chunk, LatestPush& latest, bool skipped, Answers& answers) {
  latest.open = false;
  --open_pushes_;
  if (latest.wants_value && !skipped) {
    latest.stage == Stage::kReduce ? SendAverage(chunk, latest.rank, answers)
                                   : SendValue(chunk, latest.rank, narrow_, answers);
    if (latest.value_at != 0) PlaceValue(chunk, latest, answers.back());
    return;
  }
  answers.push_back({latest.rank, skipped ? Result::KIND_SKIPPED : Result::KIND_APPLIED, layout_.id,
                     chunk.index});
}

void ServedKey::CheckRule(const Chunk& chunk, const Optimizer& optimizer) const {
  if (SameRule(optimizer, chunk.rule) && !(async_ && std::holds_alternative<Sum>(optimizer)))
    return;
  throw Malformed("it pushes {} with {}, which is not that key's optimizer", Quote(layout_.name),
                  Describe(optimizer));
}

void ServedKey::CheckRule(const Optimizer& optimizer) {
  const std::scoped_lock lock(chunks_.front().mu);
  CheckRule(chunks_.front(), optimizer);
}

void ServedKey::CountRowSteps(Chunk& chunk, std::uint64_t row_steps) {
  if (row_steps <= chunk.row_steps) return;
  chunk.shard->set_steps(chunk.shard->steps() + row_steps - chunk.row_steps);
  chunk.row_steps = row_steps;
}

void ServedKey::RunRound(Chunk& chunk, Decision decision, const Optimizer& optimizer, int workers,
                         std::size_t first, std::size_t count) {
  if (decision.updates()) {
    chunk.sent_rounded = false;
    CountRowSteps(chunk, row_steps_);
  }
  // SGD's momentum begins once for the whole key, even in a chunk that rows have missed.
  std::optional<Pass> pass =
      chunk.shard->BeginRound(layout_.name, decision, optimizer, workers,
                              rows_had_momentum_ ? Shard::FillOnCpu : Shard::Fill());
  if (!pass) return;
  if (pass->num_gradients == 0) {
    const bool wide = std::ranges::count(chunk.pushes.subspan(first, count),
                                         Part::KIND_PUSH_FLOAT32, &LatestPush::kind) > 0;
    thread_local std::vector<const void*> gradients;
    gradients.clear();
    for (std::size_t source = first; source < first + count; ++source) {
      const Part::Kind kind = chunk.pushes[source].kind;
      if (kind == Part::KIND_PUSH && wide) Widen(chunk, source);
      if (kind != Part::KIND_PUSH_NOTHING) gradients.push_back(Gradient(chunk, source));
    }
    pass->gradient_dtype = wide ? DType::kFloat32 : layout_.dtype;
    pass->gradients = gradients.data();
    pass->num_gradients = gradients.size();
  }
  const trace::Span span(TraceKindOf(*pass), {ValueBytes(chunk), layout_.name, chunk.version + 1});
  chunk.shard->norms().Add(RunPassOnCpu(*pass, 0, chunk.size));
}

Norms ServedKey::AverageNorms() {
  Norms total = rows_.HeldNorms();
  for (Chunk& chunk : chunks_) {
    const std::scoped_lock lock(chunk.mu);
    total.Add(chunk.shard->norms());
  }
  return total;
}

KeyProgress ServedKey::Progress() {
  KeyProgress progress;
  progress.written[static_cast<int>(Array::kMomentum)] = rows_had_momentum_;
  for (Chunk& chunk : chunks_) {
    const std::scoped_lock lock(chunk.mu);
    CountRowSteps(chunk, row_steps_);
    progress.Add(chunk.shard->progress());
  }
  return progress;
}

void ServedKey::ApplyRuns(const RowTerms& terms, std::span<const RunMerger::Merged> runs) {
  const std::size_t whole = wire::ChunkElements(DTypeSize(layout_.dtype));
  const std::uint64_t earlier = row_steps_;
  for (std::size_t i = 0; terms.steps && i < chunks_.size(); ++i) {
    const std::scoped_lock lock(chunks_[i].mu);
    chunks_[i].shard->set_steps(*terms.steps);
    chunks_[i].row_steps = earlier;
  }
  std::map<std::size_t, Pass> row_wise;  // By chunk. A row may lie in several.
  for (auto rest = runs; !rest.empty();) {
    Chunk& chunk = chunks_[rest.front().begin / whole];
    const auto elsewhere = std::ranges::find_if(
        rest, [&](const RunMerger::Merged& run) { return run.begin / whole != chunk.index; });
    const auto lock = LockFilled(chunk);
    if (terms.overwrites == Array::kValue) chunk.sent_rounded = false;
    CountRowSteps(chunk, earlier);
    if (const Pass pass = chunk.shard->BeginRowRound(terms, Shard::FillOnCpu);
        pass.row_width != 0) {
      row_wise.emplace(chunk.index, pass);
    } else {
      RunOnCpu(pass, {rest.begin(), elsewhere}, chunk.index * whole);
    }
    if (!terms.overwrites) ++chunk.row_steps;
    rest = {elsewhere, rest.end()};
  }
  if (!row_wise.empty()) {
    RunRowWise(runs, [&](const RunMerger::Merged& run, const PassUser& use) {
      const std::scoped_lock lock(chunks_[run.begin / whole].mu);
      use(row_wise.at(run.begin / whole), run.begin % whole);
    });
  }
  if (terms.overwrites) return;
  ++row_steps_;
  if (MakeStep(terms.optimizer, 1).uses[slot::kMomentum]) rows_had_momentum_ = true;
}

void ServedKey::ReadRun(Array array, std::size_t begin, std::size_t size, void* to) {
  const std::size_t whole = wire::ChunkElements(DTypeSize(layout_.dtype));
  Chunk& chunk = chunks_[begin / whole];
  const auto lock = LockFilled(chunk);
  const StoredArray stored = chunk.shard->View(array);
  stored.Read(begin % whole, size, stored.data == nullptr ? InitialValue(array, chunk.rule) : 0,
              to);
}

// A pass takes gradients of one dtype.
void ServedKey::Widen(Chunk& chunk, std::size_t source) {
  const std::byte* const gradient = Gradient(chunk, source);
  thread_local std::vector<std::byte> narrow;
  narrow.assign(gradient, gradient + ValueBytes(chunk));
  Convert(narrow.data(), layout_.dtype, Slot(chunk, source), DType::kFloat32, chunk.size);
  chunk.pushes[source].kind = Part::KIND_PUSH_FLOAT32;
  chunk.pushes[source].gradient_at = 0;
}

void ServedKey::CloseRound(Chunk& chunk, Answers& answers) {
  Round round(layout_.name, chunk.version + 1);
  for (std::size_t source = 0; source < chunk.pushes.size(); ++source) {
    const LatestPush& latest = chunk.pushes[source];
    round.Add(members_->sources()[source].front(), latest.optimizer,
              latest.kind != Part::KIND_PUSH_NOTHING, latest.stage, latest.carry);
  }
  const Decision decision = round.Decide();
  if (decision.updates() && chunk.weights_source && Edited(chunk)) {
    chunk.awaits_weights = true;
    answers.push_back({*chunk.weights_source, Result::KIND_SEND_WEIGHTS, layout_.id, chunk.index});
    return;
  }
  RunRound(chunk, decision, chunk.pushes[0].optimizer, members_->size(), 0, chunk.pushes.size());
  chunk.weights_source.reset();
  RaiseTo(rounds_, ++chunk.version);
  for (LatestPush& latest : chunk.pushes) Answer(chunk, latest, decision.skips(), answers);
}

void ServedKey::ApplyAlone(Chunk& chunk, std::size_t source) {
  LatestPush& latest = chunk.pushes[source];
  if (latest.kind == Part::KIND_PUSH_NOTHING) return;
  RunRound(chunk, {Decision::Action::kApplySum}, latest.optimizer, members_->size(), source, 1);
  RaiseTo(max_staleness_, chunk.version++ - latest.version_seen++);
}

void ServedKey::ReleaseHeld(Chunk& chunk, Answers& answers) {
  // In async mode each rank is a source.
  const auto staleness = members_->Track([&](int rank) { return chunk.pushes[rank].round; });
  for (LatestPush& latest : chunk.pushes) {
    if (!latest.open) continue;
    RaiseTo(rounds_, std::min(staleness.slowest(), latest.round));
    if (!staleness.HoldsBack(latest.round)) Answer(chunk, latest, /*skipped=*/false, answers);
  }
}

void ServedKey::Release(Answers& answers) {
  const auto hold = members_->loans().Hold();
  for (std::size_t i = 0; async_ && open_pushes_ > 0 && i < chunks_.size(); ++i) {
    const std::scoped_lock lock(chunks_[i].mu);
    ReleaseHeld(chunks_[i], answers);
  }
}

ServedKey::State ServedKey::Reserve(const Optimizer& rule) {
  State reserved;
  for (Chunk& chunk : chunks_) {
    const std::scoped_lock lock(chunk.mu);
    reserved.push_back(chunk.shard->Reserve(rule));
  }
  return reserved;
}

void ServedKey::Reset(const Optimizer& rule, State reserved) {
  const auto no_round_of_rows = rows_.Pause();  // A row-wise one keeps its passes between locks.
  for (Chunk& chunk : chunks_) {
    const std::scoped_lock lock(chunk.mu);
    if (std::ranges::any_of(chunk.pushes, &LatestPush::open))
      throw Malformed("{} has an open round", Quote(layout_.name));
    chunk.shard->Reset(rule, std::move(reserved[chunk.index]));
    chunk.rule = rule;
    chunk.row_steps = 0;
  }
  row_steps_ = 0;
  rows_had_momentum_ = false;
}

void ServedKey::Extend(State reserved) {
  for (Chunk& chunk : chunks_) {
    const std::scoped_lock lock(chunk.mu);
    chunk.shard->Extend(std::move(reserved[chunk.index]));
  }
}

std::optional<Clock::time_point> ServedKey::waiting_since() const {
  return open_pushes_ > 0 ? std::optional(last_push_.load()) : rows_.waiting_since();
}

std::optional<Wait> ServedKey::Waiting() {
  if (std::optional<Wait> wait = rows_.Waiting()) return wait;
  for (std::size_t i = 0; open_pushes_ > 0 && i < chunks_.size(); ++i) {
    Chunk& chunk = chunks_[i];
    const std::scoped_lock lock(chunk.mu);
    const auto latest = std::ranges::find(chunk.pushes, true, &LatestPush::open);
    if (latest == chunk.pushes.end() || chunk.awaits_weights) continue;
    const auto staleness =
        members_->Track([&](int rank) { return chunk.pushes[members_->source_of(rank)].round; });
    return Wait{.what = DescribeRound(layout_.name, latest->round),
                .waiter = latest->rank,
                .missing = staleness.Missing(latest->round),
                .since = last_push_,
                .key = layout_.id,
                .number = latest->round};
  }
  return std::nullopt;
}

}  // namespace gradkv::server
// NOLINTEND(*-unchecked-optional-access)
