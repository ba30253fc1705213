#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "gradkv/optimizer.h"

namespace gradkv {

// `round 7 of "fc1.weight"`.
std::string DescribeRound(std::string_view key, std::uint64_t round);

// Gathers the workers' pushes of one key into one decision: which hyperparameters to apply, and
// whether there is anything to apply. It knows nothing of how the gradients travel.
class Round {
 public:
  Round(std::string_view key, std::uint64_t number) : key_(key), number_(number) {}

  // Throws kFailedPrecondition, naming both ranks, if the hyperparameters differ from the first's.
  void Add(int rank, const Optimizer& optimizer, bool has_gradient);

  // With no gradient from anyone, the key keeps its value, state and step count, as in PyTorch.
  bool skipped() const { return skipped_; }
  const Optimizer& optimizer() const { return optimizer_; }

 private:
  std::string_view key_;
  std::uint64_t number_;
  std::optional<int> first_rank_;
  Optimizer optimizer_;
  bool skipped_ = true;
};

}  // namespace gradkv
