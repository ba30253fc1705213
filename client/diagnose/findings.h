// From readings to causes. Nothing here knows where the readings came from, or how they are shown.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/diagnose/readings.h"

namespace gradkv::diagnose {

enum class Cause : std::uint8_t {
  kStrayContexts,
  kOneGpuHeavy,
  kOtherProcess,
  kNoProcess,
  kFirstStepPeak,
  kGrowing,
  kStarved,
  kBalanced,
  kSingleGpu,
  kUnknown,
};

std::string_view CauseName(Cause cause);  // "stray-contexts". Stable.

// Its text may hold processes' names as they were given, so every output must escape it.
struct Finding {
  Cause cause;
  std::vector<int> gpus;
  std::string evidence;
  std::string fix;
};

struct Diagnosis {
  std::optional<int> heaviest;    // A GPU's index. Nothing if none is in use.
  std::optional<double> ratio;    // That over the median of the others in use. Nothing with one.
  std::vector<Finding> findings;  // The most important first. Never empty.
};

Diagnosis Diagnose(const Readings& readings);

}  // namespace gradkv::diagnose
