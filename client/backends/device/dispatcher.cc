#include "client/backends/device/dispatcher.h"

#include <algorithm>
#include <limits>

#include "common/engine/round.h"

namespace gradkv {
namespace {

constexpr std::size_t kMostTasks = std::tuple_size_v<decltype(Desk::tasks)>;

// Workers in step ask for the same thing at nearly the same moment. Waiting a little lets one
// all-gather serve them all, and lets them all leave with no copy to the host.
constexpr std::chrono::milliseconds kAwaitOtherPulls{1};
constexpr std::chrono::milliseconds kAwaitOtherLeavers{100};

Task::Kind KindOf(const Round& round, bool wanted) {
  if (round.skipped()) return round.drops_average() ? Task::Kind::kDrop : Task::Kind::kSkip;
  if (round.stage() == Stage::kReduce) return wanted ? Task::Kind::kHoldPull : Task::Kind::kHold;
  if (round.stage() != Stage::kWhole) return Task::Kind::kApply;
  return wanted ? Task::Kind::kPushPull : Task::Kind::kPush;
}

}  // namespace

Exchange::Outcome Dispatcher::Run(std::size_t block_bytes) {
  Desk& own = desks_.own(0);
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (ended_ || desks_.at(rank, 0).batches_taken < own.batches) return Exchange::Outcome::kIdle;
  }
  HearPulls();
  std::vector<Task> tasks;
  AddRounds(tasks);
  AddPulls(tasks);
  if (tasks.empty()) AddEnd(tasks);
  if (tasks.empty()) {
    return pulls_.empty() && !first_leaver_ ? Exchange::Outcome::kIdle : Exchange::Outcome::kBusy;
  }
  std::ranges::copy(tasks, own.tasks.begin());
  own.num_tasks = tasks.size();
  own.block_bytes = block_bytes;
  ++own.batches;
  group_.RingAll();
  return Exchange::Outcome::kWorked;
}

void Dispatcher::HearPulls() {
  for (int rank = 0; rank < group_.size(); ++rank) {
    Desk& desk = desks_.at(rank, 0);
    const std::uint64_t asked = desk.pulls_asked;
    if (desk.pulls_heard == asked) continue;
    for (std::uint64_t i = desk.pulls_heard; i < asked; ++i) {
      ++pulls_[desk.pulls[i % desk.pulls.size()]].ranks;
    }
    desk.pulls_heard = asked;
    group_.Ring(rank);
  }
}

void Dispatcher::AddRounds(std::vector<Task>& tasks) {
  parking_.Release(pushes_);
  std::erase_if(pushes_, [this](const Operation* push) {
    const KeyId key = push->transfer.key;
    const bool waits = keys_[key].announcement(0).arrivals < push->round * group_.size();
    if (waits) parking_.Park(key, push);
    return waits;
  });
  std::ranges::sort(pushes_, [](auto* a, auto* b) { return GoesBefore(*a, *b); });
  const auto ready = pushes_.begin();
  const auto taken = ready + std::min<std::ptrdiff_t>(std::ssize(pushes_), kMostTasks);
  for (const Operation* const push : std::span(ready, taken)) {
    const DeviceKey& key = keys_[push->transfer.key];
    Round round(key.name, push->round);
    bool wanted = false;
    for (int rank = 0; rank < group_.size(); ++rank) {
      const Announcement& announced = key.announcement(rank);
      round.Add(rank, announced.optimizer, announced.has_gradient, announced.stage,
                announced.carry);
      wanted |= announced.wants_result;
    }
    tasks.push_back(
        {static_cast<std::uint32_t>(push->transfer.key), KindOf(round, wanted), 0, round.carry()});
  }
  pushes_.erase(ready, taken);
}

void Dispatcher::AddPulls(std::vector<Task>& tasks) {
  const Clock::time_point now = Clock::now();
  for (auto it = pulls_.begin(); it != pulls_.end() && tasks.size() < kMostTasks;) {
    if (it->second.ranks < group_.size() && now - it->second.since < kAwaitOtherPulls) {
      ++it;
      continue;
    }
    std::uint64_t row_round = std::numeric_limits<std::uint64_t>::max();
    for (int rank = 0; rank < group_.size(); ++rank) {
      row_round =
          std::min(row_round, keys_[it->first].announcement(rank).rows.applied_round.load());
    }
    tasks.push_back({it->first, Task::Kind::kPull, row_round});
    it = pulls_.erase(it);
  }
}

void Dispatcher::AddEnd(std::vector<Task>& tasks) {
  int leavers = 0;
  for (int rank = 0; rank < group_.size(); ++rank) leavers += desks_.at(rank, 0).leaving ? 1 : 0;
  if (leavers == 0) return;
  if (!first_leaver_) first_leaver_ = Clock::now();
  const bool all = leavers == group_.size();
  if (!all && Clock::now() - *first_leaver_ < kAwaitOtherLeavers) return;
  tasks.push_back({0, all ? Task::Kind::kEnd : Task::Kind::kSpillAndEnd});
  ended_ = true;
}

}  // namespace gradkv
