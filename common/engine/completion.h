// When a round is complete, and whom it waits for until then.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

namespace gradkv {

// Counts a key's arrivals over all its rounds, so that nobody has to reset it: round n is complete
// at n times the number of parties. None may arrive for a round before the last is complete. It can
// lie in shared memory.
class Arrivals {
 public:
  // True for the arrival that completes the round.
  bool Arrive(std::uint64_t round, std::size_t parties) { return ++count_ == round * parties; }
  bool Complete(std::uint64_t round, std::size_t parties) const {
    return count_ >= round * parties;
  }

 private:
  std::atomic<std::uint64_t> count_ = 0;
};

// What `round_of` says of a rank that no round waits for.
inline constexpr std::uint64_t kEveryRound = std::numeric_limits<std::uint64_t>::max();

// The ranks that have not reached `round`. `round_of(rank)` is the latest that a rank has.
template <typename RoundOf>
std::vector<int> RanksBehind(std::uint64_t round, int ranks, const RoundOf& round_of) {
  std::vector<int> behind;
  for (int rank = 0; rank < ranks; ++rank) {
    if (round_of(rank) < round) behind.push_back(rank);
  }
  return behind;
}

// Says whose pushes of a key are held back, and by whom, when a rank may be at most `bound` rounds
// ahead of the slowest. Sync mode is a bound of zero.
template <typename RoundOf>
class StalenessTracker {
 public:
  StalenessTracker(int ranks, std::optional<std::uint64_t> bound, const RoundOf& round_of)
      : ranks_(ranks), bound_(bound.value_or(kEveryRound)), round_of_(round_of) {
    for (int rank = 0; rank < ranks; ++rank) slowest_ = std::min(slowest_, round_of(rank));
  }

  std::uint64_t slowest() const { return slowest_; }
  bool HoldsBack(std::uint64_t round) const { return slowest_ < Needed(round); }
  std::vector<int> Missing(std::uint64_t round) const {
    return RanksBehind(Needed(round), ranks_, round_of_);
  }

 private:
  std::uint64_t Needed(std::uint64_t round) const { return round - std::min(round, bound_); }

  int ranks_;
  std::uint64_t bound_;
  RoundOf round_of_;
  std::uint64_t slowest_ = kEveryRound;
};

}  // namespace gradkv
