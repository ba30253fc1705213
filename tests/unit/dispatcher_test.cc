#include "client/backends/device/dispatcher.h"

#include <gmock/gmock.h>

#include <deque>

namespace gradkv {
namespace {

using std::chrono_literals::operator""ms;
using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;
using testing::SizeIs;

auto OfKey(std::uint32_t key) { return Field(&Task::key, key); }
auto OfKind(Task::Kind kind) { return Field(&Task::kind, kind); }

class Dispatching : public testing::Test {
 protected:
  void AddRound(std::uint32_t key, std::uint64_t sequence, int priority = 0) {
    Operation& push = pushes_.emplace_back();
    push.call = std::make_shared<Call>();
    push.call->sequence = sequence;
    push.call->options.priority = priority;
    dispatcher.AddRound(push, {key});
  }

  static constexpr Dispatcher::Time kStart = {};
  Dispatcher dispatcher{3};

 private:
  std::deque<Operation> pushes_;
};

TEST_F(Dispatching, RoundsGoByPriorityAndThenInTheOrderOfTheirCalls) {
  AddRound(10, 2);
  AddRound(11, 1);
  AddRound(12, 3, /*priority=*/1);
  EXPECT_THAT(dispatcher.NextBatch(0, kStart), ElementsAre(OfKey(12), OfKey(11), OfKey(10)));
  EXPECT_THAT(dispatcher.NextBatch(0, kStart), IsEmpty());
  EXPECT_FALSE(dispatcher.waiting());
}

TEST_F(Dispatching, WhatDoesNotFitGoesInTheNextBatch) {
  for (std::uint32_t key = 0; key <= Dispatcher::kMostTasks; ++key) AddRound(key, key);
  dispatcher.AddPull(9000, kStart);
  EXPECT_THAT(dispatcher.NextBatch(0, kStart + 5ms), SizeIs(Dispatcher::kMostTasks));
  EXPECT_THAT(dispatcher.NextBatch(0, kStart + 5ms),
              ElementsAre(OfKey(Dispatcher::kMostTasks), OfKey(9000)));
}

TEST_F(Dispatching, APullGoesOnceAllHaveAskedOrAfterAMoment) {
  dispatcher.AddPull(1, kStart);
  for (int rank = 0; rank < 3; ++rank) dispatcher.AddPull(2, kStart);
  EXPECT_THAT(dispatcher.NextBatch(0, kStart), ElementsAre(OfKey(2)));
  EXPECT_TRUE(dispatcher.waiting());
  EXPECT_THAT(dispatcher.NextBatch(0, kStart + 1ms), ElementsAre(OfKind(Task::Kind::kPull)));
}

TEST_F(Dispatching, TheRingEndsOnceAfterItsLastRoundWithNoSpillIfAllLeave) {
  AddRound(1, 1);
  EXPECT_THAT(dispatcher.NextBatch(3, kStart), ElementsAre(OfKind(Task::Kind::kRound)));
  EXPECT_THAT(dispatcher.NextBatch(3, kStart), ElementsAre(OfKind(Task::Kind::kEnd)));
  dispatcher.AddPull(1, kStart);
  EXPECT_THAT(dispatcher.NextBatch(3, kStart + 5ms), IsEmpty());
}

TEST_F(Dispatching, ALeaverWaitsALittleForTheOthersAndThenAllSpill) {
  EXPECT_THAT(dispatcher.NextBatch(1, kStart), IsEmpty());
  EXPECT_THAT(dispatcher.NextBatch(2, kStart + 99ms), IsEmpty());
  EXPECT_TRUE(dispatcher.waiting());
  EXPECT_THAT(dispatcher.NextBatch(2, kStart + 100ms),
              ElementsAre(OfKind(Task::Kind::kSpillAndEnd)));
}

}  // namespace
}  // namespace gradkv
