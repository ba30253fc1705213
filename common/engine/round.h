#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "gradkv/error.h"
#include "gradkv/experimental.h"
#include "gradkv/optimizer.h"

namespace gradkv {

// `round 7 of "fc1.weight"`.
std::string DescribeRound(std::string_view key, std::uint64_t round);

// For Stage::kApplyHeld on a key that holds no average.
Error NothingHeld(std::string_view key);

// Gathers the workers' pushes of one key into one decision: which hyperparameters to apply, and
// whether there is anything to apply. It knows nothing of how the gradients travel.
class Round {
 public:
  Round(std::string_view key, std::uint64_t number) : key_(key), number_(number) {}

  // Throws kFailedPrecondition, naming both ranks, if the push does not go with the first.
  void Add(int rank, const Optimizer& optimizer, bool has_gradient, Stage stage = Stage::kWhole,
           double carry = 0);

  // With no gradient from anyone, the key keeps its value, state and step count, as in PyTorch.
  bool skipped() const { return skipped_; }
  const Optimizer& optimizer() const { return optimizer_; }
  Stage stage() const { return stage_; }
  double carry() const { return carry_; }  // The workers' together.

  // A skipped reduce leaves the held average alone, unless every worker has let go of it.
  bool drops_average() const { return skipped_ && stage_ == Stage::kReduce && carry_ == 0; }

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
