#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "gradkv/memory_usage.h"

namespace gradkv {

enum class Purpose : std::uint8_t { kWeights, kGradients, kOptimizerState, kStaging, kCached };

// Counts the bytes of one place by purpose. Its owner does the locking.
class Ledger {
 public:
  explicit Ledger(std::string place) { usage_.place = std::move(place); }

  void Add(Purpose purpose, std::size_t bytes) {
    Account(purpose) += bytes;
    usage_.total += bytes;
    usage_.peak = std::max(usage_.peak, usage_.total);
  }

  void Remove(Purpose purpose, std::size_t bytes) {
    Account(purpose) -= bytes;
    usage_.total -= bytes;
  }

  void ResetPeak() { usage_.peak = usage_.total; }

  const MemoryUsage& usage() const { return usage_; }

 private:
  std::size_t& Account(Purpose purpose) {
    switch (purpose) {
      case Purpose::kWeights:
        return usage_.weights;
      case Purpose::kGradients:
        return usage_.gradients;
      case Purpose::kOptimizerState:
        return usage_.optimizer_state;
      case Purpose::kStaging:
        return usage_.staging;
      case Purpose::kCached:
        break;
    }
    return usage_.cached;
  }

  MemoryUsage usage_;
};

}  // namespace gradkv
