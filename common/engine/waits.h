// Waits that can never end. Workers find them in shared memory, and servers among their streams.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "gradkv/error.h"

namespace gradkv {

// The error for a wait of `waiter`, if a rank that it misses has left.
std::optional<Error> FindDeparture(int waiter, std::string_view what, std::span<const int> missing,
                                   const std::function<bool(int rank)>& has_left);

// One *sweep* over the ranks could find each blocked at a different moment. Two in a row, between
// which no rank has woken, cannot.
class DeadlockDetector {
 public:
  // `wakeups` is any count that moves whenever the rank might go on.
  void Report(int rank, std::uint64_t wakeups, std::string_view waits_for);
  void Forget(int rank);  // It has left.

  // Begins the next sweep and returns true, if this many ranks have reported. Throws kAborted, with
  // who waits for what, if they are deadlocked.
  bool EndSweep(int ranks);
  std::uint64_t sweep() const { return sweep_; }

 private:
  std::uint64_t sweep_ = 0;
  std::map<int, std::uint64_t> wakeups_;
  std::map<int, std::uint64_t> last_wakeups_;
  std::map<int, std::string> waits_;
};

// What `min_workers` cannot go with, and what it cannot outlive.
Error WorkersHoldShards();
Error LeaderLost(int rank, std::string_view call);

}  // namespace gradkv
