#include "common/memory/report.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "common/core/bytes.h"

namespace gradkv {

std::optional<Imbalance> FindImbalance(std::span<const double> amounts) {
  std::vector<double> others;
  std::ranges::copy_if(amounts, std::back_inserter(others),
                       [](double amount) { return amount > 0; });
  if (others.size() < 2) return std::nullopt;
  std::ranges::sort(others);
  others.pop_back();
  const double median = (others[(others.size() - 1) / 2] + others[others.size() / 2]) / 2;
  const auto heaviest = std::ranges::max_element(amounts);
  return Imbalance{static_cast<std::size_t>(heaviest - amounts.begin()), *heaviest / median};
}

std::string FormatMemoryReport(const std::vector<std::vector<MemoryUsage>>& by_rank) {
  constexpr std::string_view kRow = "{:>4}  {:<8}{:>12}{:>12}{:>17}{:>12}{:>12}{:>12}{:>12}\n";
  std::string report = fmt::format(kRow, "rank", "place", "weights", "gradients", "optimizer_state",
                                   "staging", "cached", "total", "peak");
  std::vector<double> peaks;
  std::vector<std::string> names;
  bool emulated = false;
  for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
    for (const MemoryUsage& u : by_rank[rank]) {
      report += fmt::format(kRow, rank, u.place, FormatBytes(u.weights), FormatBytes(u.gradients),
                            FormatBytes(u.optimizer_state), FormatBytes(u.staging),
                            FormatBytes(u.cached), FormatBytes(u.total), FormatBytes(u.peak));
      peaks.push_back(static_cast<double>(u.peak));
      names.push_back(fmt::format("{} of rank {}", u.place, rank));
      emulated |= u.place.starts_with("emu:");
    }
  }
  if (const std::optional<Imbalance> imbalance = FindImbalance(peaks)) {
    report += fmt::format("imbalance ratio {:.2f}: the peak on {} over the median of the others",
                          imbalance->ratio, names[imbalance->heaviest]);
  } else {
    report += "no imbalance ratio: fewer than two places are in use";
  }
  return emulated ? report + "\nThe emu: devices are emulated in host memory." : report;
}

}  // namespace gradkv
