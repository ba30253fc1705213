// What a round decides, and what a shard does about it.
#include "common/engine/round.h"

#include <gmock/gmock.h>

#include "common/engine/shard.h"
#include "common/kernels/cpu/fused_pass.h"
#include "heap_source.h"
#include "tests/conformance/expect.h"

namespace gradkv {
namespace {

using Action = Decision::Action;
using conformance::ExpectError;

// Two ranks push at one stage.
Decision Decide(Stage stage, bool first_gives, bool second_gives, double carry = 0) {
  Round round("w", 1);
  round.Add(0, SGD{}, first_gives, stage, carry);
  round.Add(1, SGD{}, second_gives, stage, carry);
  return round.Decide();
}

TEST(Round, OneGradientIsEnoughAndNoneSkips) {
  EXPECT_EQ(Decide(Stage::kWhole, false, true).action, Action::kApplySum);
  EXPECT_EQ(Decide(Stage::kWhole, false, false).action, Action::kSkip);
  EXPECT_EQ(Decide(Stage::kReduce, true, false).action, Action::kHold);
  EXPECT_EQ(Decide(Stage::kApplyHeld, false, false).action, Action::kApplyHeld);
  EXPECT_EQ(Decide(Stage::kApplyAgreed, true, true).action, Action::kApplyAgreed);
  EXPECT_EQ(Decide(Stage::kApplyAgreed, false, false).action, Action::kSkip);
}

TEST(Round, AnEmptyReduceDropsTheAverageUnlessItIsCarried) {
  EXPECT_EQ(Decide(Stage::kReduce, false, false).action, Action::kDrop);
  EXPECT_EQ(Decide(Stage::kReduce, false, false, 1).action, Action::kSkip);
  EXPECT_EQ(Decide(Stage::kReduce, true, true, 0.25).carry, 0.5);
}

TEST(Round, APushThatDoesNotGoWithTheFirstNamesBothRanks) {
  Round round("w", 7);
  round.Add(2, SGD{.lr = 1}, true);
  ExpectError(ErrorCode::kFailedPrecondition, {"round 7", "rank 2", "lr=1", "rank 5", "lr=2"},
              [&] { round.Add(5, SGD{.lr = 2}, true); });
  ExpectError(ErrorCode::kFailedPrecondition, {"ranks 2 and 5", "stages"},
              [&] { round.Add(5, SGD{.lr = 1}, true, Stage::kReduce); });
  ExpectError(ErrorCode::kFailedPrecondition, {"stages"},
              [] { Decide(Stage::kApplyAgreed, true, false); });
}

// One weight under plain SGD, among two workers.
class ShardRounds : public testing::Test {
 protected:
  ShardRounds() { weight() = 10; }

  float& weight() { return *reinterpret_cast<float*>(shard.value()); }

  // False if the round had no pass.
  bool Play(Decision decision, float sum = 0) {
    std::optional<Pass> pass = shard.BeginRound("w", decision, kRule, 2);
    if (!pass) return false;
    const void* const gradient = &sum;
    if (pass->num_gradients == 0) pass->gradients = &gradient;
    pass->num_gradients = 1;
    RunPassOnCpu(*pass, 0, 1);
    return true;
  }

  static constexpr SGD kRule{.lr = 1};
  std::shared_ptr<Pool> pool =
      std::make_shared<Pool>("host", std::make_shared<HeapSource>(), std::nullopt);
  Shard shard{*pool, DType::kFloat32, 1, kRule, {.holds_average = true}};
};

TEST_F(ShardRounds, OnlyAnUpdateMovesTheWeightAndCountsAStep) {
  EXPECT_FALSE(Play({Action::kSkip}));
  EXPECT_TRUE(Play({Action::kHold}, 6));
  EXPECT_EQ(std::pair(weight(), shard.steps()), std::pair(10.0F, 0UL));
  Play({Action::kApplyHeld}, 100);
  EXPECT_EQ(std::pair(weight(), shard.steps()), std::pair(7.0F, 1UL));
  Play({Action::kApplySum}, 6);
  EXPECT_EQ(std::pair(weight(), shard.steps()), std::pair(1.0F, 2UL));
}

TEST_F(ShardRounds, ACarryAddsTheLastAverageOnlyIfThereIsOne) {
  Play({Action::kHold, 2}, 6);  // Its memory starts as NaN.
  EXPECT_EQ(*static_cast<const float*>(shard.average()), 3);
  Play({Action::kSkip, 2});
  Play({Action::kHold, 2}, 2);
  EXPECT_EQ(*static_cast<const float*>(shard.average()), 4);
}

TEST_F(ShardRounds, ADroppedAverageCannotBeApplied) {
  Play({Action::kHold}, 6);
  EXPECT_FALSE(Play({Action::kDrop}));
  ExpectError(ErrorCode::kFailedPrecondition, {"\"w\"", "no average"},
              [&] { Play({Action::kApplyHeld}); });
  EXPECT_EQ(shard.steps(), 0);
}

}  // namespace
}  // namespace gradkv
