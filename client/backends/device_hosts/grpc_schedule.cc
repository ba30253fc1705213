#include "client/backends/device_hosts/grpc_schedule.h"

#include <algorithm>
#include <utility>

#include "proto/convert.h"

namespace gradkv {
namespace {

using v1::PeerMessage;

constexpr auto kFrozenAfter = 5 * kWaitTick;
constexpr int kMostDelayedRounds = 64;

}  // namespace

GrpcSchedule::GrpcSchedule(GrpcCoordinator& coordinator, const Peers::Parts& parts)
    : coordinator_(coordinator),
      keys_(parts.keys),
      rows_(parts.rows),
      dispatcher_(coordinator.size()),
      heard_(static_cast<std::size_t>(coordinator.size())) {}

// A call's keys go in one message, so rank 0 never sees half of them.
void GrpcSchedule::Announce(std::span<Operation* const> operations) {
  if (operations.empty()) return;
  PeerMessage message;
  PeerMessage::Announce& announce = *message.mutable_announce();
  std::optional<Optimizer> last;
  std::unique_lock lock(mu_);
  for (const Operation* const operation : operations) {
    const Transfer& transfer = operation->transfer;
    if (!operation->call->pushes()) {
      PeerMessage::Pull& pull = *announce.add_pulls();
      pull.set_key(static_cast<std::uint32_t>(transfer.key));
      pull.set_row_round(rows_.descriptor(transfer.key, 0).applied_round);
      continue;
    }
    if (transfer.optimizer != last) {
      *announce.add_optimizers() = wire::Encode(last.emplace(transfer.optimizer));
    }
    PeerMessage::Push& push = *announce.add_pushes();
    push.set_key(static_cast<std::uint32_t>(transfer.key));
    push.set_round(operation->round);
    push.set_optimizer(announce.optimizers_size() - 1);
    push.set_stage(static_cast<std::uint32_t>(operation->call->options.stage));
    push.set_carry(transfer.carry);
    push.set_has_gradient(!transfer.gradients.empty());
    push.set_wants_result(!transfer.outs.empty());
    pushes_[transfer.key] = operation;
  }
  if (ended_.contains(coordinator_.rank())) return;
  lock.unlock();
  coordinator_.mail().Post(0, message);
}

void GrpcSchedule::Receive(const Mail::Letter& letter) {
  const PeerMessage& message = letter.message;
  if (message.has_announce()) OnAnnounce(letter.from, message.announce());
  if (message.has_batch()) OnBatch(message.batch());
  if (message.has_leaving()) ++leavers_;
  if (message.has_heartbeat()) {
    heard_[letter.from] = {.buckets_issued = message.heartbeat().buckets_issued()};
  }
  const std::scoped_lock lock(mu_);
  if (message.has_ended()) ended_.insert(letter.from);
  if (message.has_delays()) {
    delays_ = message.delays();
    delays_at_ = Clock::now();
  }
}

void GrpcSchedule::OnAnnounce(int rank, const PeerMessage::Announce& announce) {
  for (const PeerMessage::Pull& pull : announce.pulls()) {
    dispatcher_.AddPull(pull.key(), Clock::now());
    row_rounds_[pull.key()] = std::max(row_rounds_[pull.key()], pull.row_round());
  }
  std::vector<Optimizer> optimizers;
  for (const v1::Optimizer& each : announce.optimizers()) optimizers.push_back(wire::Decode(each));
  for (const PeerMessage::Push& push : announce.pushes()) {
    auto& by_rank = rounds_[push.key()].by_rank;
    by_rank[rank] = {optimizers.at(push.optimizer()), push};
    if (std::ssize(by_rank) < coordinator_.size()) continue;
    Task task{push.key()};
    Round round(keys_.at(push.key()).name, push.round());
    for (const auto& [each, theirs] : by_rank) {
      round.Add(each, theirs.optimizer, theirs.terms.has_gradient(),
                static_cast<Stage>(theirs.terms.stage()), theirs.terms.carry());
      task.wanted |= theirs.terms.wants_result();
    }
    task.decision = round.Decide();
    rounds_.erase(push.key());
    const std::scoped_lock lock(mu_);
    dispatcher_.AddRound(*pushes_.at(push.key()), task);
  }
}

Exchange::Outcome GrpcSchedule::Progress(std::size_t block_bytes, std::uint64_t issued) {
  if (const auto now = Clock::now(); now >= next_heartbeat_ && !Ended(coordinator_.rank())) {
    next_heartbeat_ = now + (kWaitTick * 9 / 10);
    PeerMessage message;
    message.mutable_heartbeat()->set_buckets_issued(issued);
    coordinator_.mail().Post(0, message);
    if (coordinator_.rank() == 0) ReportDelays(now);
  }
  return coordinator_.rank() == 0 ? Dispatch(block_bytes) : Exchange::Outcome::kIdle;
}

// What becomes ready while rank 0 is still busy with the last batch shares the next.
Exchange::Outcome GrpcSchedule::Dispatch(std::size_t block_bytes) {
  if (taken_ < dispatched_) return Exchange::Outcome::kIdle;
  const std::vector<Task> tasks = dispatcher_.NextBatch(leavers_, Clock::now());
  if (tasks.empty()) {
    return dispatcher_.waiting() ? Exchange::Outcome::kBusy : Exchange::Outcome::kIdle;
  }
  PeerMessage message;
  message.mutable_batch()->set_block_bytes(block_bytes);
  for (const Task& task : tasks) {
    PeerMessage::Task& listed = *message.mutable_batch()->add_tasks();
    listed.set_key(task.key);
    listed.set_kind(static_cast<std::uint32_t>(task.kind));
    listed.set_wanted(task.wanted);
    listed.set_action(static_cast<std::uint32_t>(task.decision.action));
    listed.set_carry(task.decision.carry);
    if (task.kind == Task::Kind::kPull) listed.set_row_round(row_rounds_[task.key]);
  }
  ++dispatched_;
  coordinator_.mail().PostToAll(message);
  return Exchange::Outcome::kWorked;
}

void GrpcSchedule::OnBatch(const PeerMessage::Batch& batch) {
  std::vector<Task>& tasks = batches_.emplace_back(std::vector<Task>(), batch.block_bytes()).first;
  const std::scoped_lock lock(mu_);
  for (const PeerMessage::Task& task : batch.tasks()) {
    tasks.push_back({task.key(),
                     static_cast<Task::Kind>(task.kind()),
                     task.wanted(),
                     {static_cast<Decision::Action>(task.action()), task.carry()},
                     task.row_round()});
    if (tasks.back().kind == Task::Kind::kRound) pushes_.erase(task.key());
  }
}

void GrpcSchedule::ReportDelays(Clock::time_point now) {
  PeerMessage message;
  PeerMessage::Delays& delays = *message.mutable_delays();
  const std::uint64_t most = std::ranges::max(heard_, {}, &Heard::buckets_issued).buckets_issued;
  for (int rank = 0; rank < coordinator_.size(); ++rank) {
    const Heard& heard = heard_[rank];
    if (now - heard.when > kFrozenAfter || heard.buckets_issued < most) delays.add_laggards(rank);
  }
  std::map<std::vector<int>, v1::Stalls::Stall*> by_missing;
  for (const auto& [key, round] : rounds_) {
    if (now - round.since < kWaitTick) continue;
    const std::vector<int> missing = RanksBehind(
        1, coordinator_.size(), [&of = round](int rank) { return of.by_rank.count(rank); });
    if (!by_missing.contains(missing) && delays.rounds_size() == kMostDelayedRounds) continue;
    v1::Stalls::Stall*& stall = by_missing[missing];
    if (stall == nullptr) stall = delays.add_rounds();
    stall->mutable_missing()->Assign(missing.begin(), missing.end());
    stall->add_keys(static_cast<std::uint32_t>(key));
    stall->add_rounds(round.by_rank.begin()->second.terms.round());
  }
  if (delays.laggards_size() + delays.rounds_size() > 0) coordinator_.mail().PostToAll(message);
}

std::optional<Schedule::Batch> GrpcSchedule::Next() const {
  if (batches_.empty()) return std::nullopt;
  return Batch{batches_.front().first, batches_.front().second};
}

void GrpcSchedule::Take() {
  batches_.pop_front();
  ++taken_;
}

void GrpcSchedule::BeginLeaving() {
  PeerMessage message;
  message.mutable_leaving();
  if (!Ended(coordinator_.rank())) coordinator_.mail().Post(0, message);
}

void GrpcSchedule::End(bool spilled) {
  spilled_ = spilled;
  if (spilled) coordinator_.StayAfterLeaving();
  PeerMessage message;
  message.mutable_ended();
  if (spilled) coordinator_.mail().PostToAll(message);
  const std::scoped_lock lock(mu_);
  ended_.insert(coordinator_.rank());
}

bool GrpcSchedule::Ended(int rank) const {
  const std::scoped_lock lock(mu_);
  return ended_.contains(rank);
}

const PeerMessage::Delays& GrpcSchedule::RecentDelays() const {
  return Clock::now() - delays_at_ < 3 * kWaitTick ? delays_
                                                   : PeerMessage::Delays::default_instance();
}

// Once the ring has ended, a round lacks those who ended it.
std::vector<int> GrpcSchedule::Missing(KeyId key, std::uint64_t round) const {
  const std::scoped_lock lock(mu_);
  if (!pushes_.contains(key)) return {};
  if (ended_.contains(coordinator_.rank())) return coordinator_.Departed();
  for (const v1::Stalls::Stall& stall : RecentDelays().rounds()) {
    const auto found = std::ranges::find(stall.keys(), key);
    if (found != stall.keys().end() &&
        stall.rounds(static_cast<int>(found - stall.keys().begin())) == round) {
      return {stall.missing().begin(), stall.missing().end()};
    }
  }
  return {};
}

// If none lags, it is rank 0's turn.
std::vector<int> GrpcSchedule::Laggards() const {
  const std::scoped_lock lock(mu_);
  std::vector<int> ranks(RecentDelays().laggards().begin(), RecentDelays().laggards().end());
  if (ended_.contains(coordinator_.rank())) {
    ranks = RanksBehind(1, coordinator_.size(), [](int /*rank*/) { return 0U; });
  }
  const auto blameless = [&](int rank) {
    return rank == coordinator_.rank() || ended_.contains(rank);
  };
  std::erase_if(ranks, blameless);
  if (ranks.empty() && !blameless(0)) ranks.push_back(0);
  return ranks;
}

}  // namespace gradkv
