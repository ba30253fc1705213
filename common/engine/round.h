#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "gradkv/experimental.h"
#include "gradkv/optimizer.h"

namespace gradkv {

// `round 7 of "fc1.weight"`.
std::string DescribeRound(std::string_view key, std::uint64_t round);

// What the owners of a key do in one round. Shard::BeginRound carries it out.
struct Decision {
  enum class Action : std::uint8_t {
    kSkip,         // Nobody gave a gradient, so the key keeps its value, state and step count.
    kDrop,         // The same for a reduce, when every worker has let go of the held average.
    kHold,         // Keeps the average of the gradients.
    kApplySum,     // The rest run the rule: on the sum of the gradients,
    kApplyHeld,    // on the held average,
    kApplyAgreed,  // or on a gradient that every worker has.
  };

  Action action = Action::kSkip;
  double carry = 0;  // The workers' together.

  bool skips() const { return action < Action::kHold; }
  bool holds() const { return action == Action::kHold; }
  bool updates() const { return action > Action::kHold; }
};

// Gathers the workers' pushes of one key into one decision: which hyperparameters to apply, and
// whether there is anything to apply. It knows nothing of how the gradients travel.
class Round {
 public:
  Round(std::string_view key, std::uint64_t number) : key_(key), number_(number) {}

  // Throws kFailedPrecondition, naming both ranks, if the push does not go with the first.
  void Add(int rank, const Optimizer& optimizer, bool has_gradient, Stage stage = Stage::kWhole,
           double carry = 0);

  Decision Decide() const;

 private:
  std::string_view key_;
  std::uint64_t number_;
  std::optional<int> first_rank_;
  Optimizer optimizer_;
  Stage stage_ = Stage::kWhole;
  double carry_ = 0;
  bool skipped_ = true;
};

}  // namespace gradkv
