#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "server/roster.h"

namespace gradkv::server {

// How far the ranks have come with one key, and so whose pushes are held back and by whom.
// `round_of(rank)` is the latest round that the rank has pushed. Sync mode is a staleness of zero,
// in which a rank that has left still counts.
template <typename RoundOf>
class Standings {
 public:
  Standings(const Roster& roster, RoundOf round_of) : roster_(roster), round_of_(round_of) {
    for (int rank = 0; rank < roster.size(); ++rank) {
      if (Counts(rank)) slowest_ = std::min(slowest_, round_of(rank));
    }
  }

  std::uint64_t slowest() const { return slowest_; }

  bool HoldsBack(std::uint64_t round) const {
    const bool unbounded = roster_.async() && !roster_.terms().has_staleness();
    return !unbounded && TooFarBehind(slowest_, round);
  }

  // The ranks that a push of `round` waits for.
  std::vector<int> Missing(std::uint64_t round) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < roster_.size(); ++rank) {
      if (Counts(rank) && TooFarBehind(round_of_(rank), round)) ranks.push_back(rank);
    }
    return ranks;
  }

 private:
  bool Counts(int rank) const { return !roster_.async() || !roster_.left(rank); }

  bool TooFarBehind(std::uint64_t behind, std::uint64_t round) const {
    return behind + roster_.terms().staleness() < round;
  }

  const Roster& roster_;
  const RoundOf round_of_;
  std::uint64_t slowest_ = std::numeric_limits<std::uint64_t>::max();
};

}  // namespace gradkv::server
