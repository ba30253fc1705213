#include "common/engine/waits.h"

#include <vector>

#include "common/core/error.h"

namespace gradkv {

Error LeftEarly(int leaver, int needed_by, std::string_view needed_for) {
  return MakeError(
      ErrorCode::kAborted,
      "rank {} closed the store or exited, but rank {} still needed it for {}. If it "
      "did not stop for an error of its own, give every rank the same number of steps.",
      leaver, needed_by, needed_for);
}

Error Deadlock(const std::map<int, std::string>& waits_by_rank) {
  std::map<std::string_view, std::vector<int>> ranks_by_wait;
  for (const auto& [rank, wait] : waits_by_rank) ranks_by_wait[wait].push_back(rank);
  std::string report;
  for (const auto& [wait, ranks] : ranks_by_wait) {
    report += fmt::format("{}{} {} for {}", report.empty() ? "" : "; ", NameRanks(ranks),
                          ranks.size() == 1 ? "waits" : "wait", wait);
  }
  return MakeError(ErrorCode::kAborted,
                   "deadlock: {}. Push the same keys on every rank, and make collective calls in "
                   "the same order.",
                   report);
}

}  // namespace gradkv
