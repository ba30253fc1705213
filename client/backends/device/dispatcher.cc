#include "client/backends/device/dispatcher.h"

#include <algorithm>

namespace gradkv {

// Workers in step ask for the same thing at nearly the same moment. Waiting a little lets one
// all-gather serve them all, and lets them all leave with no copy to the host.
constexpr std::chrono::milliseconds kAwaitOtherPulls{1};
constexpr std::chrono::milliseconds kAwaitOtherLeavers{100};

std::vector<Task> Dispatcher::NextBatch(int leavers, Time now) {
  std::vector<Task> tasks;
  if (ended_) return tasks;
  std::ranges::sort(rounds_, [](auto& a, auto& b) { return GoesBefore(*a.first, *b.first); });
  while (tasks.size() < std::min(rounds_.size(), kMostTasks))
    tasks.push_back(rounds_[tasks.size()].second);
  rounds_.erase(rounds_.begin(), rounds_.begin() + std::ssize(tasks));

  std::erase_if(pulls_, [&](const auto& entry) {
    const auto& [key, pull] = entry;
    if (tasks.size() == kMostTasks || (pull.ranks < ranks_ && now - pull.since < kAwaitOtherPulls))
      return false;
    tasks.push_back({static_cast<std::uint32_t>(key), Task::Kind::kPull});
    return true;
  });
  if (!tasks.empty() || leavers == 0) return tasks;

  if (!first_leaver_) first_leaver_ = now;
  ended_ = leavers == ranks_ || now - *first_leaver_ >= kAwaitOtherLeavers;
  if (ended_) tasks.push_back({0, leavers == ranks_ ? Task::Kind::kEnd : Task::Kind::kSpillAndEnd});
  return tasks;
}

}  // namespace gradkv
