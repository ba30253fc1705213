#include "common/engine/waits.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/core/error.h"

namespace gradkv {

std::optional<Error> FindDeparture(int waiter, std::string_view what, std::span<const int> missing,
                                   const std::function<bool(int)>& has_left) {
  const auto leaver = std::ranges::find_if(missing, has_left);
  if (leaver == missing.end()) return std::nullopt;
  return MakeError(
      ErrorCode::kAborted,
      "rank {} closed the store or exited, but rank {} still needed it for {}. If it "
      "did not stop for an error of its own, give every rank the same number of steps.",
      *leaver, waiter, what);
}

void DeadlockDetector::Report(int rank, std::uint64_t wakeups, std::string_view waits_for) {
  wakeups_[rank] = wakeups;
  waits_[rank] = waits_for;
}

void DeadlockDetector::Forget(int rank) {
  wakeups_.erase(rank);
  waits_.erase(rank);
}

bool DeadlockDetector::EndSweep(int ranks) {
  if (wakeups_.empty() || std::ssize(wakeups_) < ranks) return false;
  if (wakeups_ != last_wakeups_) {
    last_wakeups_ = std::exchange(wakeups_, {});
    ++sweep_;
    return true;
  }
  std::map<std::string_view, std::vector<int>> ranks_by_wait;
  for (const auto& [rank, wait] : waits_) ranks_by_wait[wait].push_back(rank);
  std::string report;
  for (const auto& [wait, ranks] : ranks_by_wait) {
    report += fmt::format("{}{} {} for {}", report.empty() ? "" : "; ", NameRanks(ranks),
                          ranks.size() == 1 ? "waits" : "wait", wait);
  }
  throw MakeError(ErrorCode::kAborted,
                  "deadlock: {}. Push the same keys on every rank, and make collective calls in "
                  "the same order.",
                  report);
}

Error WorkersHoldShards() {
  return {ErrorCode::kInvalidArgument,
          "min_workers cannot be used here: the workers would hold the shards, and a lost one's "
          "would be gone. Run gradkv-server on other hosts, set GRADKV_SERVERS, and use "
          R"("distributed" without colocate.)"};
}

Error LeaderLost(int rank, std::string_view call) {
  return MakeError(ErrorCode::kUnavailable,
                   "rank {} was lost while it did {} for all the members. Do that again, after a "
                   "restart of the job unless it was a save.",
                   rank, call);
}

}  // namespace gradkv
