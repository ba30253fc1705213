#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace gradkv::diagnose {

// One GPU at one moment, or at one step.
struct Sample {
  std::optional<double> seconds = {};  // From any fixed start.
  std::optional<double> used_mib = {};
  std::optional<double> utilization_percent = {};
  std::optional<double> pcie_rx_mib_s = {};
  std::optional<double> pcie_tx_mib_s = {};

  // From the program's own allocator: its live tensors, those and its cache, and the most that
  // its tensors took during the step.
  std::optional<double> allocated_mib = {};
  std::optional<double> reserved_mib = {};
  std::optional<double> peak_mib = {};
};

// The least, the most and the mean of the figures that were given.
struct Range {
  std::size_t count = 0;
  double least = 0;
  double most = 0;
  double sum = 0;

  void Add(std::optional<double> value);
  void Add(const Range& other);
  double mean() const { return sum / static_cast<double>(count); }  // Only with a count.
};

// Consecutive samples, from number `first` on.
struct Span {
  std::size_t first = 0;
  std::size_t count = 0;
  Range seconds, used_mib, utilization_percent, pcie_rx_mib_s, pcie_tx_mib_s;
  Range allocated_mib, reserved_mib, peak_mib;
  std::size_t idle = 0;  // Samples with a utilization under kIdlePercent.

  static constexpr double kIdlePercent = 30;

  void Add(const Span& later);
};

// Any number of samples in bounded memory. The first few keep a span each, since the first step is
// special. Later ones share spans, which double in length whenever there are too many.
class Series {
 public:
  static constexpr std::size_t kExactSpans = 8;
  static constexpr std::size_t kMostSpans = 512;

  void Add(const Sample& sample);

  std::size_t size() const {
    return spans_.empty() ? 0 : spans_.back().first + spans_.back().count;
  }
  const Sample& last() const { return last_; }  // Empty if there is none.
  const std::vector<Span>& spans() const { return spans_; }

 private:
  void Halve();

  Sample last_;
  std::vector<Span> spans_;
  std::size_t span_length_ = 1;
};

}  // namespace gradkv::diagnose
