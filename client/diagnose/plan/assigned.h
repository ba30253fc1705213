// The optimizers that the store has no rule for, and whose parameters DistributedOptimizer assigns
// to one rank each. Their state is keys of its own, in the weights' dtype.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "client/diagnose/plan/model.h"

namespace gradkv::diagnose {

struct AssignedOptimizer {
  std::string_view name;
  int arrays;  // Of the parameter's size.

  // The elements of each array of a tensor's state. None if AdamW takes it, as beside Muon.
  std::optional<std::vector<std::size_t>> StateOf(const ModelTensor& tensor) const;
};

inline constexpr std::array<AssignedOptimizer, 8> kAssignedOptimizers = {{{"Muon", 1},
                                                                          {"Adafactor", 1},
                                                                          {"Adadelta", 2},
                                                                          {"Adamax", 2},
                                                                          {"ASGD", 1},
                                                                          {"NAdam", 2},
                                                                          {"RAdam", 2},
                                                                          {"Rprop", 2}}};

}  // namespace gradkv::diagnose
