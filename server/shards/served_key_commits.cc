// A key's rounds in an elastic attempt. v1::Commit describes them.
#include <algorithm>
#include <string>

#include "common/core/text.h"
#include "proto/convert.h"
#include "server/shards/scale.h"
#include "server/shards/served_key.h"

namespace gradkv::server {

// Each stream's push gets its own answer, so whatever a lost rank leaves holds up nobody.
void ServedKey::TakeElastic(Chunk& chunk, int rank, const v1::Part& part,
                            std::span<const Optimizer> optimizers, wire::Payload& payload,
                            Answers& answers) {
  const v1::Commit& commit = members_->stream(rank).commit;
  const bool due = commit.number() > chunk.committed;
  LatestPush& latest = chunk.pushes[rank];
  if (part.kind() == v1::Part::KIND_WEIGHTS && commit.number() > 0) {
    std::string too_late;
    due ? TakeWeights(chunk, payload) : payload.AppendTo(too_late, ValueBytes(chunk));
  } else if (part.optimizer() >= optimizers.size() || part.gradient_at() != 0) {
    throw wire::Malformed("a push has no optimizer, or an address");
  } else if (commit.number() == 0) {
    Accept(chunk, rank, part, optimizers[part.optimizer()], payload);
    latest.staged = true;
    latest.wants_value = false;
    return Answer(chunk, latest, /*skipped=*/false, answers);
  } else {
    latest.optimizer = optimizers[part.optimizer()];
    latest.rank = rank;
    latest.stage = wire::Decode(part.stage());
    latest.wants_value = part.wants_value();
    chunk.weights_hash = part.weights_hash();
    if (due && DecideCommit(chunk, latest, commit).updates() && part.has_weights_hash() &&
        Edited(chunk)) {
      answers.push_back({rank, v1::Result::KIND_SEND_WEIGHTS, layout_.id, chunk.index});
      return;
    }
  }
  if (due) CloseCommit(chunk, latest, commit);
  // A rank that was given up may ask about a round that is long past.
  const bool lacks = latest.stage == Stage::kReduce && chunk.shard && !chunk.shard->average();
  ++open_pushes_;
  Answer(chunk, latest, chunk.skipped || lacks, answers);
}

Decision ServedKey::DecideCommit(const Chunk& chunk, const LatestPush& asked,
                                 const v1::Commit& commit) const {
  const bool fits = asked.stage == Stage::kWhole || layout_.holds_average;
  if (!fits || (asked.stage == Stage::kApplyHeld) != commit.contributors().empty()) {
    throw wire::Malformed("{} takes no such commit", Quote(layout_.name));
  }
  if (asked.stage != Stage::kReduce) CheckRule(chunk, asked.optimizer);
  if (asked.stage == Stage::kApplyHeld) return {Decision::Action::kApplyHeld};
  Round round(layout_.name, chunk.version + 1);
  for (const std::uint32_t rank : commit.contributors()) {
    const LatestPush& theirs = chunk.pushes[rank];
    if (!theirs.staged) {
      throw wire::Malformed("rank {} has not pushed {}", rank, Quote(layout_.name));
    }
    round.Add(static_cast<int>(rank), asked.optimizer, theirs.kind != v1::Part::KIND_PUSH_NOTHING,
              asked.stage, theirs.carry);
  }
  return round.Decide();
}

void ServedKey::CloseCommit(Chunk& chunk, const LatestPush& asked, const v1::Commit& commit) {
  const Decision decision = DecideCommit(chunk, asked, commit);
  for (std::size_t rank = 0; rank < chunk.pushes.size(); ++rank) {
    LatestPush& theirs = chunk.pushes[rank];
    theirs.staged = false;
    if (!std::ranges::binary_search(commit.contributors(), rank)) {
      theirs.kind = v1::Part::KIND_PUSH_NOTHING;
    }
    if (theirs.kind == v1::Part::KIND_PUSH_NOTHING || asked.stage != Stage::kWhole) continue;
    const bool wide = theirs.kind == v1::Part::KIND_PUSH_FLOAT32;
    Scale(Slot(chunk, rank), wide ? DType::kFloat32 : layout_.dtype, chunk.size, commit.scale());
  }
  RunRound(chunk, decision, asked.optimizer, commit.contributors_size(), 0, chunk.pushes.size());
  chunk.committed = commit.number();
  chunk.skipped = decision.skips();
  rounds_ = std::max(rounds_.load(), ++chunk.version);
}

}  // namespace gradkv::server
