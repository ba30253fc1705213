// What a plan means, in words.
#pragma once

#include <string>
#include <vector>

#include "client/diagnose/plan/plan.h"

namespace gradkv::diagnose {

struct Advice {
  const PlacementPlan* recommended = nullptr;  // Points into the plan. Null if nothing fits.
  std::string reason;                          // Or what would fit.
  std::vector<std::string> notes;
  std::vector<std::string> left_out;
};

Advice Advise(const Plan& plan);

}  // namespace gradkv::diagnose
