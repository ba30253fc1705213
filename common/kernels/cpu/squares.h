#pragma once

#include <array>
#include <cstddef>
#include <numeric>
#include <span>

namespace gradkv {

// In double, which no float32's square overflows. Separate sums let the additions overlap.
inline double SumOfSquares(std::span<const float> values) {
  std::array<double, 8> sums = {};
  const auto add = [&](std::size_t lane, double value) { sums[lane] += value * value; };
  for (; values.size() >= sums.size(); values = values.subspan(sums.size())) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) add(lane, values[lane]);
  }
  for (const float value : values) add(0, value);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace gradkv
