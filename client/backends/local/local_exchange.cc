#include "client/backends/local/local_exchange.h"

#include <algorithm>
#include <span>

#include "common/core/tensor.h"
#include "common/engine/round.h"

namespace gradkv {
namespace {

// A call this large has pushed its first outs out of the cache before it returns.
constexpr std::size_t kStreamFromBytes = std::size_t{16} << 20;

Staging& StagingOf(const Operation& operation) {
  return static_cast<Staging&>(*operation.attachment);
}

bool Skipped(const Operation& operation, const LocalKey& key) {
  return operation.call->pushes() && key.tally().skipped_round == operation.round;
}

}  // namespace

LocalExchange::LocalExchange(Group& group, CallQueue& queue, std::deque<LocalKey>& keys)
    : group_(group),
      heap_(*group.heap()),
      queue_(queue),
      keys_(keys),
      batch_(ThreadsPerWorker(group.size())),
      parking_(group) {}

Exchange::Outcome LocalExchange::Progress() {
  Admit();
  copying_ = false;
  prepared_.clear();
  for (Open& open : open_) {
    if (batch_.Full()) break;
    if (Prepare(open)) prepared_.push_back(&open);
  }
  batch_.Run();
  if (group_.failed()) return Outcome::kWorked;  // Its tensors may have changed under the batch.

  bool awaited = false;
  for (Open* const open : prepared_) {
    if (!Announce(*open)) continue;
    group_.GiveNews(open->operation->transfer.key);
    awaited = true;
  }
  if (awaited) group_.RingAll();
  std::erase_if(open_, [](const Open& open) { return open.gone; });
  if (!prepared_.empty()) return Outcome::kWorked;
  return copying_ ? Outcome::kBusy : Outcome::kIdle;
}

void LocalExchange::Admit() {
  const auto before = std::ssize(open_);
  for (Operation* const operation : queue_.TakeOpened()) {
    open_.push_back({operation, operation->call->pushes() ? Step::kPost : Step::kCollect});
  }
  const auto order = [](const Open& a, const Open& b) {
    return GoesBefore(*a.operation, *b.operation);
  };
  std::sort(open_.begin() + before, open_.end(), order);
  for (const Open& open : std::span(open_).subspan(before)) {
    Staging& staging = StagingOf(*open.operation);
    StartCopies(staging, staging.downloads, &Streams::down);
  }
  parking_.Release(open_);
  std::sort(open_.begin() + before, open_.end(), order);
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
  std::vector<std::shared_ptr<Event>>& events = StagingOf(operation).copying;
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

bool LocalExchange::Prepare(Open& open) {
  const Operation& operation = *open.operation;
  if (StillCopying(operation)) return false;
  LocalKey& key = keys_[operation.transfer.key];
  const auto park = [&] {
    parking_.Park(operation.transfer.key, open);
    open.gone = true;
    return false;
  };
  if (open.next == Step::kPost) {
    PreparePost(operation, key);
  } else if (open.next == Step::kApply) {
    if (key.tally().arrivals < operation.round * group_.size()) return park();
    PrepareApply(operation, key);
  } else if (open.next == Step::kCollect) {
    if (key.tally().slices < operation.round * key.parts.size()) return park();
    PrepareCollect(operation, key);
  }
  return true;
}

bool LocalExchange::Announce(Open& open) {
  const Operation& operation = *open.operation;
  const LocalKey& key = keys_[operation.transfer.key];
  Post& post = key.post(group_.rank());
  if (open.next == Step::kPost) {
    open.next = key.shard ? Step::kApply : Step::kCollect;
    post.posted_round = operation.round;
    return ++key.tally().arrivals == operation.round * group_.size();
  }
  if (open.next == Step::kApply) {
    open.next = Step::kCollect;
    post.applied_round = operation.round;
    return ++key.tally().slices == operation.round * key.parts.size();
  }
  Staging& staging = StagingOf(operation);
  if (open.next == Step::kCollect && !staging.uploads.empty() && !Skipped(operation, key)) {
    open.next = Step::kFinish;
    StartCopies(staging, staging.uploads, &Streams::up);
    return false;
  }
  open.gone = true;
  queue_.Finish(operation);
  return false;
}

void LocalExchange::PreparePost(const Operation& operation, const LocalKey& key) {
  Post& post = key.post(group_.rank());
  post.optimizer = operation.transfer.optimizer;
  post.num_gradients = static_cast<std::uint32_t>(operation.transfer.gradients.size());
  post.num_outs = 0;
  if (key.own.bytes == key.bytes) return;  // Nobody else reads or writes these tensors.

  const std::size_t after_own = key.own.offset + key.own.bytes;
  const std::size_t staged_bytes = key.bytes - key.own.bytes;
  std::size_t staging_used = 0;
  for (std::size_t i = 0; i < post.num_gradients; ++i) {
    void* const gradient = operation.transfer.gradients[i].data;
    post.gradients[i] = {.data = heap_.Locate(gradient, key.bytes), .gap = 0};
    if (post.gradients[i].data != 0) continue;
    std::byte* const staged = StagingOf(operation).host->data() + staging_used;
    staging_used += staged_bytes;
    batch_.AddCopy(staged, gradient, key.own.offset);
    batch_.AddCopy(staged + key.own.offset, Advance(gradient, after_own), key.bytes - after_own);
    post.gradients[i] = {.data = heap_.Locate(staged, staged_bytes), .gap = key.own.bytes};
  }
  for (const TensorView& out : operation.transfer.outs) {
    if (const Ref ref = heap_.Locate(out.data, key.bytes)) post.outs[post.num_outs++] = ref;
  }
}

void LocalExchange::PrepareApply(const Operation& operation, LocalKey& key) {
  const Transfer& transfer = operation.transfer;
  Round round(key.name, operation.round);
  gradients_.clear();
  outs_.clear();
  for (int rank = 0; rank < group_.size(); ++rank) {
    round.Add(rank, key.post(rank).optimizer, key.post(rank).num_gradients > 0);
    if (key.bytes == 0) continue;
    if (rank != group_.rank()) {
      AddPeerTensors(rank, key);
      continue;
    }
    for (const TensorView& gradient : transfer.gradients) {
      gradients_.push_back(Advance(gradient.data, key.own.offset));
    }
    for (const TensorView& out : transfer.outs) {
      outs_.push_back(Advance(out.data, key.own.offset));
    }
  }
  if (round.skipped()) {
    key.tally().skipped_round = operation.round;
    return;
  }
  // NOLINTNEXTLINE(*-unchecked-optional-access): only an owner applies.
  Pass pass = key.shard->NextPass(round.optimizer());
  if (operation.call->options.training_step) {
    pass.weights = Advance(transfer.outs.front().data, key.own.offset);
  }
  pass.stream_outs = operation.call->bytes >= kStreamFromBytes;
  batch_.AddPass(pass, gradients_, outs_);
}

void LocalExchange::AddPeerTensors(int rank, const LocalKey& key) {
  const Post& post = key.post(rank);
  for (const Post::Gradient& gradient : std::span(post.gradients).first(post.num_gradients)) {
    const std::size_t offset = key.own.offset - (rank < group_.rank() ? gradient.gap : 0);
    gradients_.push_back(heap_.Resolve(gradient.data + offset, key.own.bytes));
  }
  for (const Ref out : std::span(post.outs).first(post.num_outs)) {
    outs_.push_back(heap_.Resolve(out + key.own.offset, key.own.bytes));
  }
}

void LocalExchange::PrepareCollect(const Operation& operation, const LocalKey& key) {
  const bool pushed = operation.call->pushes();
  if (Skipped(operation, key)) return;
  for (const TensorView& out : operation.transfer.outs) {
    if (pushed && heap_.Locate(out.data, key.bytes) != 0) continue;
    for (const LocalKey::Part& part : key.parts) {
      if (pushed && part.owner == group_.rank()) continue;
      batch_.AddCopy(Advance(out.data, part.offset), part.value, part.bytes);
    }
  }
}

Stall LocalExchange::Explain(KeyId key_id, std::uint64_t round) {
  const LocalKey& key = keys_[key_id];
  Stall stall{.what = DescribeRound(key.name, round), .missing = {}};
  const auto is_peer = [this](int rank) { return rank != group_.rank(); };
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (is_peer(rank) && key.post(rank).posted_round < round) stall.missing.push_back(rank);
  }
  if (!stall.missing.empty()) return stall;
  for (const LocalKey::Part& part : key.parts) {
    if (is_peer(part.owner) && key.post(part.owner).applied_round < round) {
      stall.missing.push_back(part.owner);
    }
  }
  return stall;
}

}  // namespace gradkv
