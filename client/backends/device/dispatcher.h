#pragma once

#include <chrono>
#include <cstddef>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "client/backends/device/device_key.h"
#include "client/backends/device/schedule.h"
#include "client/backends/host/call_queue.h"
#include "client/backends/host/exchange.h"
#include "client/backends/host/parking.h"

namespace gradkv {

// Rank 0's side of the schedule.
class Dispatcher {
 public:
  Dispatcher(Group& group, const Desks& desks, const std::deque<DeviceKey>& keys)
      : group_(group), desks_(desks), keys_(keys), parking_(group) {}

  // A round needs rank 0's push, so those are the only rounds to watch.
  void Watch(const Operation& push) { pushes_.push_back(&push); }

  // Publishes a batch, if all have taken the last and anything is ready.
  Exchange::Outcome Run(std::size_t block_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  struct Wanted {
    int ranks = 0;
    Clock::time_point since = Clock::now();
  };

  void HearPulls();
  void AddRounds(std::vector<Task>& tasks);
  void AddPulls(std::vector<Task>& tasks);
  void AddEnd(std::vector<Task>& tasks);

  Group& group_;
  const Desks& desks_;
  const std::deque<DeviceKey>& keys_;
  std::vector<const Operation*> pushes_;
  Parking<const Operation*> parking_;
  std::map<std::uint32_t, Wanted> pulls_;
  std::optional<Clock::time_point> first_leaver_;
  bool ended_ = false;
};

}  // namespace gradkv
