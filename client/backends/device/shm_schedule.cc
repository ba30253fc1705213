#include "client/backends/device/shm_schedule.h"

#include <algorithm>
#include <utility>

namespace gradkv {

using Outcome = Exchange::Outcome;

void ShmSchedule::Announce(std::span<Operation* const> operations) {
  if (operations.empty()) return;
  bool completes = false;
  ++own_.announcing;
  for (const Operation* const operation : operations) {
    const Transfer& transfer = operation->transfer;
    if (!operation->call->pushes()) {
      unasked_.push_back(transfer.key);
      continue;
    }
    const DeviceKey& key = keys_[transfer.key];
    Announcement& own = key.announcement(group_.rank());
    own.optimizer = transfer.optimizer;
    own.carry = transfer.carry;
    own.stage = operation->call->options.stage;
    own.has_gradient = !transfer.gradients.empty();
    own.wants_result = !transfer.outs.empty();
    own.round = operation->round;
    if (key.announcement(0).arrivals.Arrive(operation->round, group_.size())) {
      group_.NotifyKey(transfer.key);
      completes = true;
    }
    if (group_.rank() == 0) pushes_.push_back(operation);
  }
  ++own_.announcing;
  if (completes) group_.Notify(0);
}

Outcome ShmSchedule::Progress(std::size_t block_bytes, std::uint64_t issued) {
  own_.last_seen = std::chrono::steady_clock::now();
  own_.buckets_issued = issued;
  const bool asked = AskForPulls();
  const Outcome outcome = group_.rank() == 0 ? Dispatch(block_bytes) : Outcome::kIdle;
  return asked ? Outcome::kWorked : outcome;
}

bool ShmSchedule::AskForPulls() {
  if (own_.ended) unasked_.clear();
  const std::size_t room = own_.pulls.size() - (own_.pulls_asked - own_.pulls_heard);
  const std::size_t count = std::min(room, unasked_.size());
  for (std::size_t i = 0; i < count; ++i, unasked_.pop_front()) {
    own_.pulls[(own_.pulls_asked + i) % own_.pulls.size()] =
        static_cast<std::uint32_t>(unasked_.front());
  }
  if (count == 0) return false;
  own_.pulls_asked += count;
  group_.Notify(0);
  return true;
}

void ShmSchedule::CollectRounds() {
  wait_list_.Release(pushes_);
  for (const Operation* const push : std::exchange(pushes_, {})) {
    const DeviceKey& key = keys_[push->transfer.key];
    if (!key.announcement(0).arrivals.Complete(push->round, group_.size())) {
      wait_list_.Add(push->transfer.key, push);
      continue;
    }
    Task task{static_cast<std::uint32_t>(push->transfer.key)};
    Round round(key.name, push->round);
    for (int rank = 0; rank < group_.size(); ++rank) {
      const Announcement& theirs = key.announcement(rank);
      round.Add(rank, theirs.optimizer, theirs.has_gradient, theirs.stage, theirs.carry);
      task.wanted |= theirs.wants_result;
    }
    task.decision = round.Decide();
    dispatcher_.AddRound(*push, task);
  }
}

// Nothing while a worker is announcing.
std::optional<std::uint64_t> ShmSchedule::CountAnnouncements() const {
  std::uint64_t total = 0;
  for (int rank = 0; rank < group_.size(); ++rank) {
    const std::uint64_t count = slots_.at(rank, 0).announcing;
    if (count % 2 == 1) return std::nullopt;
    total += count;
  }
  return total;
}

Outcome ShmSchedule::Dispatch(std::size_t block_bytes) {
  const auto now = std::chrono::steady_clock::now();
  int leavers = 0;
  for (int rank = 0; rank < group_.size(); ++rank) {
    ScheduleSlot& slot = slots_.at(rank, 0);
    if (slot.batches_taken < own_.batches) return Outcome::kIdle;
    leavers += slot.leaving ? 1 : 0;
    const std::uint64_t asked = slot.pulls_asked;
    for (std::uint64_t i = slot.pulls_heard; i < asked; ++i) {
      dispatcher_.AddPull(slot.pulls[i % slot.pulls.size()], now);
    }
    if (slot.pulls_heard.exchange(asked) != asked) group_.Notify(rank);
  }
  // Half of a call's keys would make a bucket of their own, with its own collectives.
  const std::optional<std::uint64_t> announcements = CountAnnouncements();
  CollectRounds();
  if (!announcements || announcements != CountAnnouncements()) return Outcome::kBusy;
  std::vector<Task> tasks = dispatcher_.NextBatch(leavers, now);
  if (tasks.empty()) return dispatcher_.waiting() ? Outcome::kBusy : Outcome::kIdle;
  for (Task& task : tasks) {
    if (task.kind != Task::Kind::kPull) continue;
    task.row_round = kEveryRound;
    for (int rank = 0; rank < group_.size(); ++rank) {
      task.row_round =
          std::min(task.row_round, keys_[task.key].announcement(rank).rows.applied_round.load());
    }
  }
  std::ranges::copy(tasks, own_.tasks.begin());
  own_.num_tasks = tasks.size();
  own_.block_bytes = block_bytes;
  ++own_.batches;
  group_.NotifyAll();
  return Outcome::kWorked;
}

std::optional<Schedule::Batch> ShmSchedule::Next() const {
  const ScheduleSlot& leader = slots_.at(0, 0);
  if (own_.batches_taken == leader.batches) return std::nullopt;
  return Batch{std::span(leader.tasks).first(leader.num_tasks), leader.block_bytes};
}

void ShmSchedule::Take() {
  ++own_.batches_taken;
  group_.Notify(0);
}

void ShmSchedule::BeginLeaving() {
  own_.leaving = true;
  group_.Notify(0);
}

void ShmSchedule::End(bool /*spilled*/) {
  own_.ended = true;
  group_.NotifyAll();
}

std::vector<int> ShmSchedule::Missing(KeyId key, std::uint64_t round) const {
  return group_.PeersBehind(round,
                            [&](int rank) { return keys_[key].announcement(rank).round.load(); });
}

// If none lags, it is rank 0's turn.
std::vector<int> ShmSchedule::Laggards() const {
  std::vector<int> ranks;
  const auto add = [&](int rank) {
    if (rank != group_.rank() && !Ended(rank)) ranks.push_back(rank);
  };
  for (int rank = 0; rank < group_.size(); ++rank) {
    const ScheduleSlot& slot = slots_.at(rank, 0);
    const bool frozen = std::chrono::steady_clock::now() - slot.last_seen.load() > 5 * kWaitTick;
    if (frozen || slot.batches_taken < slots_.at(0, 0).batches ||
        slot.buckets_issued < own_.buckets_issued || own_.ended) {
      add(rank);
    }
  }
  if (ranks.empty()) add(0);
  return ranks;
}

}  // namespace gradkv
