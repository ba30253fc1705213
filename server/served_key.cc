#include "server/served_key.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "common/core/hash.h"
#include "common/core/tensor.h"
#include "common/engine/round.h"
#include "common/kernels/cpu/fused_pass.h"
#include "common/optim/optimizer.h"
#include "proto/contract.h"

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
  return kKeyBytes + chunks * (sizeof(Chunk) + (sources * sizeof(Post)));
}

std::size_t ServedKey::BytesNeeded(const Layout& layout, const Optimizer& rule,
                                   std::size_t sources) {
  return (layout.elements * Shard::BytesPerElement(layout.dtype, rule)) +
         (sources * SlotBytes(layout.dtype, layout.elements)) +
         RecordBytes(CountChunks(layout), sources);
}

ServedKey::ServedKey(Layout layout, const Optimizer& rule, std::shared_ptr<Pool> pool,
                     std::shared_ptr<const Roster> roster)
    : layout_(std::move(layout)),
      pool_(std::move(pool)),
      roster_(std::move(roster)),
      async_(roster_->async()),
      records_(pool_->Allocate(RecordBytes(CountChunks(layout_), roster_->sources().size()),
                               Purpose::kStaging)),
      slots_(pool_->Allocate(roster_->sources().size() * SlotBytes(layout_.dtype, layout_.elements),
                             Purpose::kStaging)),
      arena_(records_.data(), records_.size()),
      posts_(CountChunks(layout_) * roster_->sources().size(), &arena_),
      chunks_(CountChunks(layout_), &arena_) {
  const std::size_t sources = roster_->sources().size();
  const std::size_t whole = wire::ChunkElements(DTypeSize(layout_.dtype));
  for (std::size_t index = 0; index < chunks_.size(); ++index) {
    Chunk& chunk = chunks_[index];
    chunk.index = index;
    chunk.size = std::min(whole, layout_.elements - (index * whole));
    chunk.rule = rule;
    chunk.shard.emplace(*pool_, layout_.dtype, chunk.size, rule);
    chunk.posts = std::span(posts_).subspan(index * sources, sources);
    chunk.slots = slots_.data() + (index * sources * SlotBytes(layout_.dtype, whole));
  }
}

ServedKey::Chunk& ServedKey::Find(std::uint64_t index) {
  if (index >= chunks_.size()) throw Malformed("{} has no chunk {}", Quote(layout_.name), index);
  return chunks_[index];
}

std::size_t ServedKey::ValueBytes(const Chunk& chunk) const {
  return chunk.size * DTypeSize(layout_.dtype);
}

std::byte* ServedKey::Slot(const Chunk& chunk, std::size_t source) const {
  return chunk.slots + (source * SlotBytes(layout_.dtype, chunk.size));
}

void ServedKey::Fill(std::uint64_t index, wire::Payload& payload) {
  Chunk& chunk = Find(index);
  const std::scoped_lock lock(chunk.mu);
  if (chunk.filled) throw Malformed("it fills chunk {} of {} again", index, Quote(layout_.name));
  payload.CopyTo(chunk.shard->value(), ValueBytes(chunk));
  chunk.filled = true;
}

void ServedKey::Take(int rank, const Part& part, std::span<const Optimizer> optimizers,
                     wire::Payload& payload, Answers& answers) {
  Chunk& chunk = Find(part.chunk());
  const std::scoped_lock lock(chunk.mu);
  // Until then it holds what another job left in that memory.
  if (!chunk.filled) throw Malformed("{} has not been filled", Quote(layout_.name));
  if (part.kind() == Part::KIND_PULL) return SendValue(chunk, rank, answers);

  if (part.kind() == Part::KIND_WEIGHTS) {
    if (!chunk.awaits_weights || chunk.keeper != rank) {
      throw Malformed("the weights of {} were not asked for", Quote(layout_.name));
    }
    payload.CopyTo(chunk.shard->value(), ValueBytes(chunk));
    chunk.awaits_weights = false;
    chunk.keeper.reset();
    return CloseRound(chunk, answers);
  }

  if (part.optimizer() >= optimizers.size()) throw Malformed("a push has no optimizer");
  Accept(chunk, rank, part, optimizers[part.optimizer()], payload);
  if (async_) {
    ApplyAlone(chunk, roster_->source_of(rank));
    ReleaseHeld(chunk, answers);
  } else if (chunk.open_posts == chunk.posts.size()) {
    CloseRound(chunk, answers);
  }
}

void ServedKey::Accept(Chunk& chunk, int rank, const Part& part, const Optimizer& optimizer,
                       wire::Payload& payload) {
  const int source = roster_->source_of(rank);
  Post& post = chunk.posts[source];
  if (post.open || part.round() != post.round + 1) {
    throw Malformed("it pushes {} after round {}{}", DescribeRound(layout_.name, part.round()),
                    post.round, post.open ? ", which is still open" : "");
  }
  if (!SameRule(optimizer, chunk.rule) || (async_ && std::holds_alternative<Sum>(optimizer))) {
    throw Malformed("it pushes {} with {}, which is not that key's optimizer", Quote(layout_.name),
                    Describe(optimizer));
  }
  if (part.kind() == Part::KIND_PUSH) {
    payload.CopyTo(Slot(chunk, source), ValueBytes(chunk));
  } else if (part.kind() == Part::KIND_PUSH_FLOAT32 && IsTrainable(layout_.dtype)) {
    payload.CopyTo(Slot(chunk, source), chunk.size * sizeof(float));
  } else if (part.kind() != Part::KIND_PUSH_NOTHING) {
    throw Malformed("{} takes no part of kind {}", Quote(layout_.name), +part.kind());
  }
  if (part.has_weights_hash() && !async_) {
    chunk.keeper = rank;
    chunk.weights_hash = part.weights_hash();
  }
  post = {optimizer, part.round(), post.version_seen, rank, part.kind(), part.wants_value(), true};
  ++chunk.open_posts;
  last_push_ = Clock::now();
  ++open_posts_;
}

void ServedKey::SendValue(Chunk& chunk, int rank, Answers& answers) {
  const std::byte* value = chunk.shard->value();
  if (async_) {
    const int source = roster_->source_of(rank);
    value = static_cast<std::byte*>(std::memcpy(Slot(chunk, source), value, ValueBytes(chunk)));
    chunk.posts[source].version_seen = chunk.version;
  }
  answers.push_back({rank,
                     Result::KIND_VALUE,
                     layout_.id,
                     chunk.index,
                     {{value, ValueBytes(chunk)}, shared_from_this()}});
}

void ServedKey::Answer(Chunk& chunk, Post& post, bool skipped, Answers& answers) {
  post.open = false;
  --chunk.open_posts;
  --open_posts_;
  if (post.wants_value && !skipped) return SendValue(chunk, post.rank, answers);
  answers.push_back(
      {post.rank, skipped ? Result::KIND_SKIPPED : Result::KIND_APPLIED, layout_.id, chunk.index});
}

// One pass over the slots of `count` sources from `first` on.
void ServedKey::Apply(Chunk& chunk, const Optimizer& optimizer, std::size_t first,
                      std::size_t count) {
  const bool wide = std::ranges::count(chunk.posts.subspan(first, count), Part::KIND_PUSH_FLOAT32,
                                       &Post::kind) > 0;
  thread_local std::vector<const void*> gradients;
  gradients.clear();
  for (std::size_t source = first; source < first + count; ++source) {
    const Part::Kind kind = chunk.posts[source].kind;
    if (kind == Part::KIND_PUSH && wide) Widen(chunk, source);
    if (kind != Part::KIND_PUSH_NOTHING) gradients.push_back(Slot(chunk, source));
  }
  Pass pass = chunk.shard->NextPass(optimizer);
  if (wide) pass.gradient_dtype = DType::kFloat32;
  pass.gradients = gradients.data();
  pass.num_gradients = gradients.size();
  RunPassOnCpu(pass, 0, chunk.size);
}

// A pass takes gradients of one dtype.
void ServedKey::Widen(const Chunk& chunk, std::size_t source) const {
  std::byte* const slot = Slot(chunk, source);
  thread_local std::vector<std::byte> narrow;
  narrow.assign(slot, slot + ValueBytes(chunk));
  const void* const gradient = narrow.data();
  Pass pass;
  pass.size = chunk.size;
  pass.gradient_dtype = layout_.dtype;
  pass.gradients = &gradient;
  pass.num_gradients = 1;
  pass.value = slot;
  RunPassOnCpu(pass, 0, chunk.size);
}

void ServedKey::CloseRound(Chunk& chunk, Answers& answers) {
  Round round(layout_.name, chunk.version + 1);
  for (std::size_t source = 0; source < chunk.posts.size(); ++source) {
    const Post& post = chunk.posts[source];
    round.Add(roster_->sources()[source].front(), post.optimizer,
              post.kind != Part::KIND_PUSH_NOTHING);
  }
  if (!round.skipped()) {
    if (chunk.keeper && chunk.weights_hash != HashBytes(chunk.shard->value(), ValueBytes(chunk))) {
      chunk.awaits_weights = true;
      answers.push_back({*chunk.keeper, Result::KIND_SEND_WEIGHTS, layout_.id, chunk.index});
      return;
    }
    Apply(chunk, round.optimizer(), 0, chunk.posts.size());
  }
  chunk.keeper.reset();
  RaiseTo(rounds_, ++chunk.version);
  for (Post& post : chunk.posts) Answer(chunk, post, round.skipped(), answers);
}

void ServedKey::ApplyAlone(Chunk& chunk, std::size_t source) {
  Post& post = chunk.posts[source];
  if (post.kind == Part::KIND_PUSH_NOTHING) return;
  Apply(chunk, post.optimizer, source, 1);
  RaiseTo(max_staleness_, chunk.version++ - post.version_seen++);
}

void ServedKey::ReleaseHeld(Chunk& chunk, Answers& answers) {
  std::uint64_t slowest = std::numeric_limits<std::uint64_t>::max();
  for (int rank = 0; rank < roster_->size(); ++rank) {  // In async mode each is a source.
    if (!roster_->left(rank)) slowest = std::min(slowest, chunk.posts[rank].round);
  }
  const v1::Hello& terms = roster_->terms();
  for (Post& post : chunk.posts) {
    if (!post.open) continue;
    RaiseTo(rounds_, std::min(slowest, post.round));
    if (!terms.has_staleness() || post.round <= slowest + terms.staleness()) {
      Answer(chunk, post, /*skipped=*/false, answers);
    }
  }
}

void ServedKey::Release(Answers& answers) {
  for (std::size_t i = 0; async_ && open_posts_ > 0 && i < chunks_.size(); ++i) {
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
  for (Chunk& chunk : chunks_) {
    const std::scoped_lock lock(chunk.mu);
    if (chunk.open_posts > 0) throw Malformed("{} has an open round", Quote(layout_.name));
    chunk.shard->Reset(rule, std::move(reserved[chunk.index]));
    chunk.rule = rule;
  }
}

void ServedKey::Extend(State reserved) {
  for (Chunk& chunk : chunks_) {
    const std::scoped_lock lock(chunk.mu);
    chunk.shard->Extend(std::move(reserved[chunk.index]));
  }
}

std::optional<Clock::time_point> ServedKey::waiting_since() const {
  return open_posts_ > 0 ? std::optional(last_push_.load()) : std::nullopt;
}

std::optional<Wait> ServedKey::Waiting() {
  for (std::size_t i = 0; open_posts_ > 0 && i < chunks_.size(); ++i) {
    Chunk& chunk = chunks_[i];
    const std::scoped_lock lock(chunk.mu);
    const auto post = std::ranges::find(chunk.posts, true, &Post::open);
    if (post == chunk.posts.end() || chunk.awaits_weights) continue;
    Wait wait{DescribeRound(layout_.name, post->round),
              post->rank,
              {},
              last_push_,
              layout_.id,
              post->round};
    for (int rank = 0; rank < roster_->size(); ++rank) {
      const std::uint64_t round = chunk.posts[roster_->source_of(rank)].round;
      if (round + roster_->terms().staleness() < post->round && !(async_ && roster_->left(rank))) {
        wait.missing.push_back(rank);
      }
    }
    return wait;
  }
  return std::nullopt;
}

}  // namespace gradkv::server
// NOLINTEND(*-unchecked-optional-access)
