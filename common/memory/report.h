#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradkv/memory_usage.h"

namespace gradkv {

struct Imbalance {
  std::size_t heaviest;
  double ratio;
};

// The largest amount over the median of the others that are above zero. Nothing without two such.
std::optional<Imbalance> FindImbalance(std::span<const double> amounts);

// A row for each place of each rank and a column for each purpose, then the imbalance of peaks.
std::string FormatMemoryReport(const std::vector<std::vector<MemoryUsage>>& by_rank);

}  // namespace gradkv
