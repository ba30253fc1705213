#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "client/backends/device/schedule.h"

namespace gradkv {

// Decides on rank 0 what the next batch holds. It knows nothing of how announcements travel.
class Dispatcher {
 public:
  using Time = std::chrono::steady_clock::time_point;
  static constexpr std::size_t kMostTasks = 4096;

  explicit Dispatcher(int ranks) : ranks_(ranks) {}

  // Every rank has announced this round. `push` is rank 0's, which gives it its place.
  void AddRound(const Operation& push, const Task& task) { rounds_.emplace_back(&push, task); }
  void AddPull(KeyId key, Time now) { ++pulls_.try_emplace(key, Pull{0, now}).first->second.ranks; }

  // Empty if nothing is ready. `leavers` is the number of ranks that want to leave.
  std::vector<Task> NextBatch(int leavers, Time now);

  // Time alone will make something ready.
  bool waiting() const { return !ended_ && (!pulls_.empty() || first_leaver_); }

 private:
  struct Pull {
    int ranks;
    Time since;
  };

  const int ranks_;
  std::vector<std::pair<const Operation*, Task>> rounds_;
  std::map<KeyId, Pull> pulls_;
  std::optional<Time> first_leaver_;
  bool ended_ = false;
};

}  // namespace gradkv
