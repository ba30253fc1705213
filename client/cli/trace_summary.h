// Cuts traces into steps, and says where the time of those went.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "client/cli/trace_reader.h"

namespace gradkv::cli {

// One process's steps. Each moment of them counts once.
struct StepTimes {
  const TracedProcess* process = nullptr;
  std::int64_t total_us = 0;
  std::array<std::int64_t, trace::kKindNames.size()> by_kind_us = {};
  std::int64_t outside_us = 0;  // In no span. A server waits then, so it has none.
  std::vector<double> idle_share_by_step;

  std::size_t steps() const { return idle_share_by_step.size(); }
  double idle_share() const;
};

struct JobTimes {
  std::string job;
  std::int64_t world_size = 0;
  std::vector<StepTimes> ranks;
  std::optional<std::size_t> slowest;  // Of `ranks`. It takes two that have steps.
};

// It points into the traces.
struct TraceSummary {
  std::vector<JobTimes> jobs;
  std::vector<StepTimes> servers;
  std::set<std::string> notes;
};

TraceSummary Summarize(const Traces& traces);

}  // namespace gradkv::cli
