#include "client/backends/cpu_round/local_exchange.h"

#include <algorithm>
#include <span>

#include "client/backends/cpu_round/chained_sum.h"
#include "common/core/tensor.h"
#include "common/engine/round.h"

namespace gradkv {
namespace {

// With many small keys, most of a step is the wait for lines that another core wrote last. So they
// are asked for this many keys ahead.
constexpr std::size_t kLookAhead = 4;

bool Skipped(const Operation& operation, const LocalKey& key) {
  return operation.call->pushes() && key.counters().skipped_round == operation.round;
}

bool HasView(const Operation& operation, const LocalKey& key) {
  return !IsScattered(operation) &&
         std::ranges::any_of(operation.transfer.outs,
                             [&](const TensorView& out) { return key.IsView(out); });
}

}  // namespace

LocalExchange::LocalExchange(ShmCoordinator& group, CallQueue& queue, std::deque<LocalKey>& keys,
                             Owner& owner)
    : group_(group),
      heap_(*group.heap()),
      queue_(queue),
      keys_(keys),
      owner_(owner),
      batch_(ThreadsPerWorker(group.size())),
      wait_list_(group) {}

Exchange::Outcome LocalExchange::Progress() {
  Admit();
  copying_ = false;
  prepared_.clear();
  const std::size_t away = away_.size();
  bool worked = owner_.BeforeBatch(batch_);
  for (std::size_t i = 0; i < open_.size() && !batch_.Full(); ++i) {
    if (i + kLookAhead < open_.size()) Prefetch(open_[i + kLookAhead]);
    if (Prepare(open_[i])) prepared_.push_back(&open_[i]);
  }
  worked |= !prepared_.empty() || away_.size() > away;
  batch_.Run();
  if (group_.failed()) return Outcome::kWorked;  // Its tensors may have changed under the batch.

  for (const KeyId key : owner_.AfterBatch()) back_.push_back(away_.extract(key).mapped());
  for (Open& open : back_) prepared_.push_back(&open);
  bool awaited = false;
  for (std::size_t i = 0; i < prepared_.size(); ++i) {
    if (i + kLookAhead < prepared_.size()) {
      const LocalKey& later = keys_[prepared_[i + kLookAhead]->operation->transfer.key];
      __builtin_prefetch(&later.counters());
      __builtin_prefetch(&later.descriptor(group_.rank()).pushed_round);
    }
    if (!Announce(*prepared_[i])) continue;
    group_.NotifyKey(prepared_[i]->operation->transfer.key);
    awaited = true;
  }
  if (awaited) group_.NotifyAll();
  std::erase_if(open_, [](const Open& open) { return open.gone; });
  std::erase_if(back_, [](const Open& open) { return open.gone; });
  if (worked) return Outcome::kWorked;
  return copying_ ? Outcome::kBusy : Outcome::kIdle;
}

void LocalExchange::Admit() {
  const auto before = std::ssize(open_);
  for (Operation* const operation : queue_.TakeOpened()) {
    open_.push_back({operation, operation->call->pushes() ? Step::kPublish : Step::kCollect});
  }
  const auto order = [](const Open& a, const Open& b) {
    return GoesBefore(*a.operation, *b.operation);
  };
  const auto sort_new = [&] {  // They mostly come in order.
    const auto added = std::span(open_).subspan(before);
    if (!std::ranges::is_sorted(added, order)) std::ranges::sort(added, order);
  };
  sort_new();
  views_.clear();
  for (const Open& open : std::span(open_).subspan(before)) {
    const LocalKey& key = keys_[open.operation->transfer.key];
    if (HasView(*open.operation, key)) views_.push_back(key.shared.get());
    Staging* const staging = StagingOf(*open.operation);
    if (staging != nullptr) StartCopies(*staging, staging->downloads, &Streams::down);
  }
  SharedValue::Scan(views_);
  wait_list_.Release(open_);
  open_.insert(open_.end(), back_.begin(), back_.end());
  back_.clear();
  sort_new();
  std::inplace_merge(open_.begin(), open_.begin() + before, open_.end(), order);
}

void LocalExchange::StartCopies(Staging& staging, const std::vector<Staging::Copy>& copies,
                                std::unique_ptr<Stream> Streams::* direction) {
  for (const auto& [gpu, to, from, bytes] : copies) {
    std::unique_ptr<Stream>& stream = streams_[gpu].*direction;
    if (!stream) stream = gpu->NewStream();
    staging.fence->Order(gpu, *stream);
    stream->Copy(to, from, bytes);
    staging.copying.push_back(stream->Record());
  }
}

bool LocalExchange::StillCopying(const Operation& operation) {
  if (StagingOf(operation) == nullptr) return false;
  std::vector<std::shared_ptr<Event>>& events = StagingOf(operation)->copying;
  while (!events.empty() && events.back()->Done()) events.pop_back();
  copying_ |= !events.empty();
  return !events.empty();
}

void LocalExchange::Halt() noexcept {
  std::vector<Stream*> streams;
  for (const auto& [gpu, pair] : streams_) {
    if (pair.down) streams.push_back(pair.down.get());
    if (pair.up) streams.push_back(pair.up.get());
  }
  Quiesce(streams);
}

void LocalExchange::Prefetch(const Open& open) const {
  const LocalKey& key = keys_[open.operation->transfer.key];
  if (open.next == Step::kPublish) return key.descriptor(group_.rank()).Prefetch();
  __builtin_prefetch(&key.counters());
  if (open.next != Step::kApply) return;
  for (int rank = 0; rank < group_.size(); ++rank) key.descriptor(rank).Prefetch();
}

bool LocalExchange::Prepare(Open& open) {
  const Operation& operation = *open.operation;
  if (StillCopying(operation)) return false;
  LocalKey& key = keys_[operation.transfer.key];
  const auto wait = [&] {
    wait_list_.Add(operation.transfer.key, open);
    open.gone = true;
    return false;
  };
  const auto unless_away = [&](bool done) {
    if (!done) away_.emplace(operation.transfer.key, open);
    open.gone = !done;
    return done;
  };
  if (open.next == Step::kPublish) {
    PreparePublish(operation, key);
  } else if (open.next == Step::kAdd || open.next == Step::kApply) {
    if (!key.counters().pushes.Complete(operation.round, group_.size())) return wait();
    const Decision decision = Decide(operation, key);
    if (key.Chains(operation.call->options)) {
      const ChainedSum sum(group_, key, operation.round);
      const bool begins = key.chunks_added == decltype(key.chunks_added)();
      if (begins && decision.action != Decision::Action::kSkip) key.chained_norms = {};
      if (open.next == Step::kAdd) return sum.Add(operation.transfer.gradients, batch_) || wait();
      if (!sum.Awaited().empty()) return wait();
    }
    return unless_away(PrepareApply(operation, key, decision));
  } else if (open.next == Step::kCollect) {
    if (!operation.call->pushes()) return unless_away(owner_.Pull(operation, key, batch_));
    if (!key.counters().slices.Complete(operation.round, key.parts.size())) return wait();
    PrepareCollect(operation, key);
  }
  return true;
}

bool LocalExchange::Announce(Open& open) {
  const Operation& operation = *open.operation;
  const LocalKey& key = keys_[operation.transfer.key];
  PushDescriptor& descriptor = key.descriptor(group_.rank());
  if (open.next == Step::kAdd) {
    if (ChainedSum::PassOn(key, group_.rank(), operation.round)) open.next = Step::kApply;
    return true;
  }
  if (open.next == Step::kPublish) {
    open.next = key.owned ? Step::kApply : Step::kCollect;
    if (key.Chains(operation.call->options) && descriptor.num_gradients > 0) open.next = Step::kAdd;
    descriptor.pushed_round.store(operation.round, std::memory_order_release);
    return key.counters().pushes.Arrive(operation.round, group_.size());
  }
  if (open.next == Step::kApply) {
    open.next = Step::kCollect;
    descriptor.applied_round.store(operation.round, std::memory_order_release);
    return key.counters().slices.Arrive(operation.round, key.parts.size());
  }
  Staging* const staging = StagingOf(operation);
  const bool uploads = staging != nullptr && !staging->uploads.empty();
  if (open.next == Step::kCollect && uploads && !Skipped(operation, key)) {
    open.next = Step::kFinish;
    StartCopies(*staging, staging->uploads, &Streams::up);
    return false;
  }
  open.gone = true;
  queue_.Finish(operation);
  return false;
}

void LocalExchange::PreparePublish(const Operation& operation, LocalKey& key) {
  PushDescriptor& descriptor = key.descriptor(group_.rank());
  descriptor.optimizer = operation.transfer.optimizer;
  descriptor.carry = operation.transfer.carry;
  descriptor.stage = operation.call->options.stage;
  descriptor.num_gradients = static_cast<std::uint32_t>(operation.transfer.gradients.size());
  descriptor.num_outs = 0;
  key.chunks_added = {};
  descriptor.shares = HasView(operation, key);
  // The script has given the parameter other memory, and may still have a use for the old.
  if (key.shared && !descriptor.shares && operation.call->options.training_step) {
    key.shared->Detach();
  }
  if (key.own.bytes == key.bytes || key.Chains(operation.call->options) || IsScattered(operation)) {
    return;  // Nobody else reads or writes these tensors.
  }

  const std::size_t after_own = key.own.offset + key.own.bytes;
  const std::size_t staged_bytes = key.bytes - key.own.bytes;
  std::size_t staging_used = 0;
  for (std::size_t i = 0; i < descriptor.num_gradients; ++i) {
    void* const gradient = operation.transfer.gradients[i].data;
    descriptor.gradients[i] = {.data = heap_.Locate(gradient, key.bytes), .gap = 0};
    if (descriptor.gradients[i].data != 0) continue;
    std::byte* const staged = StagingOf(operation)->host->data() + staging_used;
    staging_used += staged_bytes;
    batch_.AddCopy(staged, gradient, key.own.offset);
    batch_.AddCopy(staged + key.own.offset, Advance(gradient, after_own), key.bytes - after_own);
    descriptor.gradients[i] = {.data = heap_.Locate(staged, staged_bytes), .gap = key.own.bytes};
  }
  for (const TensorView& out : operation.transfer.outs) {
    if (const Ref ref = heap_.Locate(out.data, key.bytes))
      descriptor.outs[descriptor.num_outs++] = ref;
  }
  descriptor.collects = descriptor.num_outs + descriptor.shares < operation.transfer.outs.size();
}

Decision LocalExchange::Decide(const Operation& operation, const LocalKey& key) const {
  Round round(key.name, operation.round);
  for (int rank = 0; rank < group_.size(); ++rank) {
    const PushDescriptor& descriptor = key.descriptor(rank);
    round.Add(group_.JobRank(rank), descriptor.optimizer, descriptor.num_gradients > 0,
              descriptor.stage, descriptor.carry);
  }
  return round.Decide();
}

bool LocalExchange::PrepareApply(const Operation& operation, LocalKey& key, Decision decision) {
  const Transfer& transfer = operation.transfer;
  gradients_.clear();
  outs_.clear();
  bool value_needed = false;
  bool shared = false;
  const bool scattered = IsScattered(operation);
  if (scattered && key.bytes > 0) {
    std::byte* const own = StagingOf(operation)->pinned->data();
    if (decision.holds()) gradients_.push_back(own);
    if (decision.updates()) outs_.push_back(own);
  }
  const bool has_tensors = key.bytes > 0 && !key.Chains(operation.call->options) && !scattered;
  for (int rank = 0; has_tensors && rank < group_.size(); ++rank) {
    shared |= key.descriptor(rank).shares;
    if (rank != group_.rank()) {
      AddPeerTensors(rank, key);
      value_needed |= key.descriptor(rank).collects;
      continue;
    }
    for (const TensorView& gradient : transfer.gradients) {
      gradients_.push_back(Advance(gradient.data, key.own.offset));
    }
    for (const TensorView& out : transfer.outs) {
      if (!key.IsView(out)) outs_.push_back(Advance(out.data, key.own.offset));
    }
  }
  if (shared) outs_.push_back(key.shared->shared() + key.own.offset);
  return owner_.Apply({operation, key, decision, gradients_, outs_, value_needed}, batch_);
}

void LocalExchange::AddPeerTensors(int rank, const LocalKey& key) {
  const PushDescriptor& descriptor = key.descriptor(rank);
  for (const PushDescriptor::Gradient& gradient :
       std::span(descriptor.gradients).first(descriptor.num_gradients)) {
    const std::size_t offset = key.own.offset - (rank < group_.rank() ? gradient.gap : 0);
    gradients_.push_back(heap_.Resolve(gradient.data + offset, key.own.bytes));
  }
  for (const Ref out : std::span(descriptor.outs).first(descriptor.num_outs)) {
    outs_.push_back(heap_.Resolve(out + key.own.offset, key.own.bytes));
  }
}

void LocalExchange::PrepareCollect(const Operation& operation, const LocalKey& key) {
  if (Skipped(operation, key) || IsScattered(operation) || owner_.Collect(operation, key, batch_))
    return;
  for (const TensorView& out : operation.transfer.outs) {
    if (key.IsView(out)) key.shared->Refresh(batch_);
    if (key.IsView(out) || heap_.Locate(out.data, key.bytes) != 0) continue;
    for (const LocalKey::Part& part : key.parts) {
      if (part.owner == group_.rank() || part.bytes == 0) continue;
      const std::byte* const value =
          part.value ? part.value : heap_.Resolve(key.descriptor(part.owner).value, part.bytes);
      batch_.AddCopy(Advance(out.data, part.offset), value, part.bytes);
    }
  }
}

Stall LocalExchange::Explain(KeyId key_id, std::uint64_t round) {
  LocalKey& key = keys_[key_id];
  const auto pushed = [&](int rank) { return key.descriptor(rank).pushed_round.load(); };
  Stall stall{DescribeRound(key.name, round), group_.PeersBehind(round, pushed)};
  if (!stall.missing.empty()) return stall;
  const PushDescriptor& own = key.descriptor(group_.rank());
  if (own.pushed_round == round && own.applied_round < round && key.Chains({.stage = own.stage})) {
    stall.missing = ChainedSum(group_, key, round).Awaited();
    std::erase(stall.missing, group_.rank());
    return stall;
  }
  stall.elsewhere = owner_.Blame(key_id, round);
  for (const LocalKey::Part& part : key.parts) {
    if (stall.elsewhere.empty() && part.owner != group_.rank() &&
        key.descriptor(part.owner).applied_round < round) {
      stall.missing.push_back(group_.JobRank(part.owner));
    }
  }
  return stall;
}

}  // namespace gradkv
