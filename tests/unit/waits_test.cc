// Whom a round waits for, and the waits that can never end.
#include "common/engine/waits.h"

#include <gmock/gmock.h>

#include "common/engine/completion.h"
#include "tests/conformance/expect.h"

namespace gradkv {
namespace {

using conformance::ExpectError;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

auto Tracker(std::optional<std::uint64_t> bound, const std::vector<std::uint64_t>& rounds) {
  return StalenessTracker(static_cast<int>(rounds.size()), bound,
                          [rounds](int rank) { return rounds[rank]; });
}

TEST(Arrivals, OnlyTheLastOfEachRoundCompletesIt) {
  Arrivals arrivals;
  for (std::uint64_t round = 1; round <= 3; ++round) {
    for (int party = 1; party <= 3; ++party) {
      EXPECT_FALSE(arrivals.Complete(round, 3));
      EXPECT_EQ(arrivals.Arrive(round, 3), party == 3);
    }
    EXPECT_TRUE(arrivals.Complete(round, 3));
  }
}

TEST(Staleness, InSyncModeAPushWaitsForAllWhoHaveNotMadeIt) {
  const auto tracker = Tracker(0, {4, 3, 4, 3});
  EXPECT_FALSE(tracker.HoldsBack(3));
  EXPECT_TRUE(tracker.HoldsBack(4));
  EXPECT_THAT(tracker.Missing(4), ElementsAre(1, 3));
}

TEST(Staleness, ARankMayBeExactlyTheBoundAhead) {
  const auto tracker = Tracker(2, {6, 3, 4});
  EXPECT_EQ(tracker.slowest(), 3);
  EXPECT_FALSE(tracker.HoldsBack(5));
  EXPECT_TRUE(tracker.HoldsBack(6));
  EXPECT_THAT(tracker.Missing(6), ElementsAre(1));
  EXPECT_FALSE(Tracker(2, {1, 0}).HoldsBack(1));
}

TEST(Staleness, NeitherARankThatHasLeftNorAnyWithoutABoundHoldsBack) {
  EXPECT_FALSE(Tracker(1, {9, kEveryRound}).HoldsBack(9));
  EXPECT_FALSE(Tracker(std::nullopt, {1000, 0}).HoldsBack(1000));
  EXPECT_THAT(Tracker(std::nullopt, {1000, 0}).Missing(1000), IsEmpty());
}

TEST(Departure, OnlyALeaverThatIsMissedEndsAWait) {
  const auto has_left = [](int rank) { return rank == 2; };
  EXPECT_FALSE(FindDeparture(0, "barrier", std::array{1, 3}, has_left));
  const Error error = FindDeparture(0, "barrier", std::array{1, 2}, has_left)
                          .value_or(Error(ErrorCode::kInternal, ""));
  EXPECT_EQ(error.code(), ErrorCode::kAborted);
  EXPECT_THAT(error.what(), HasSubstr("rank 2 closed the store or exited, but rank 0"));
}

bool Sweep(DeadlockDetector& detector, const std::vector<std::uint64_t>& wakeups, int ranks) {
  for (int rank = 0; rank < std::ssize(wakeups); ++rank) {
    detector.Report(rank, wakeups[rank], rank == 1 ? "a barrier" : "a round");
  }
  return detector.EndSweep(ranks);
}

TEST(DeadlockDetector, TwoSweepsWithNoWakeupNameWhoWaitsForWhat) {
  DeadlockDetector detector;
  EXPECT_TRUE(Sweep(detector, {5, 8, 2}, 3));
  ExpectError(ErrorCode::kAborted, {"rank 1 waits for a barrier", "ranks 0 and 2 wait for a round"},
              [&] { Sweep(detector, {5, 8, 2}, 3); });
}

TEST(DeadlockDetector, ARankThatWakesOrRunsIsNoDeadlock) {
  DeadlockDetector detector;
  for (std::uint64_t wakeups = 0; wakeups < 4; ++wakeups)
    EXPECT_TRUE(Sweep(detector, {5, wakeups}, 2));
  for (int repeat = 0; repeat < 3; ++repeat) EXPECT_FALSE(Sweep(detector, {5}, 2));
  EXPECT_EQ(detector.sweep(), 4);
}

TEST(DeadlockDetector, ADepartureTakesTwoNewSweeps) {
  DeadlockDetector detector;
  Sweep(detector, {5, 8, 2}, 3);
  detector.Forget(2);
  EXPECT_TRUE(Sweep(detector, {5, 8}, 2));
  ExpectError(ErrorCode::kAborted, {"rank 0 waits for a round"},
              [&] { Sweep(detector, {5, 8}, 2); });
}

}  // namespace
}  // namespace gradkv
