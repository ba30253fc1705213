#include "client/diagnose/series.h"

#include <algorithm>
#include <array>
#include <utility>

namespace gradkv::diagnose {
namespace {

constexpr auto kFields = std::to_array<std::pair<std::optional<double> Sample::*, Range Span::*>>({
    {&Sample::seconds, &Span::seconds},
    {&Sample::used_mib, &Span::used_mib},
    {&Sample::utilization_percent, &Span::utilization_percent},
    {&Sample::pcie_rx_mib_s, &Span::pcie_rx_mib_s},
    {&Sample::pcie_tx_mib_s, &Span::pcie_tx_mib_s},
    {&Sample::allocated_mib, &Span::allocated_mib},
    {&Sample::reserved_mib, &Span::reserved_mib},
    {&Sample::peak_mib, &Span::peak_mib},
});

}  // namespace

void Range::Add(std::optional<double> value) {
  if (value) Add(Range{1, *value, *value, *value});
}

void Range::Add(const Range& other) {
  if (other.count == 0) return;
  least = count == 0 ? other.least : std::min(least, other.least);
  most = count == 0 ? other.most : std::max(most, other.most);
  count += other.count;
  sum += other.sum;
}

void Span::Add(const Span& later) {
  count += later.count;
  idle += later.idle;
  for (const auto& [field, range] : kFields) (this->*range).Add(later.*range);
}

void Series::Add(const Sample& sample) {
  const auto full = [this] {
    return spans_.size() <= kExactSpans || spans_.back().count >= span_length_;
  };
  if (spans_.size() == kMostSpans && full()) Halve();
  if (full()) {
    const std::size_t first = size();
    spans_.emplace_back().first = first;
  }
  Span& span = spans_.back();
  ++span.count;
  if (sample.utilization_percent.value_or(100) < Span::kIdlePercent) ++span.idle;
  for (const auto& [field, range] : kFields) (span.*range).Add(sample.*field);
  last_ = sample;
}

void Series::Halve() {
  std::size_t kept = kExactSpans;
  for (std::size_t i = kExactSpans; i < spans_.size(); i += 2, ++kept) {
    spans_[kept] = spans_[i];
    spans_[kept].Add(spans_[i + 1]);
  }
  spans_.resize(kept);
  span_length_ *= 2;
}

}  // namespace gradkv::diagnose
