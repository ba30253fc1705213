// One step of one rule, as the constants that its per-element maths needs.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <string_view>

#include "gradkv/optimizer.h"

namespace gradkv {

// The first two rows of the table in rules-inl.h.
inline constexpr std::uint8_t kSumRule = 0;
inline constexpr std::uint8_t kAverageRule = 1;

// A rule keeps up to three tensors of state, each in a slot of its own.
inline constexpr int kStateSlots = 3;
namespace slot {
inline constexpr int kSquares = 0;   // torch's square_avg, exp_avg_sq or sum.
inline constexpr int kMomentum = 1;  // momentum_buffer or exp_avg.
inline constexpr int kExtra = 2;     // grad_avg (centered) or max_exp_avg_sq (amsgrad).
inline constexpr unsigned kAll = 0b111;
}  // namespace slot

// Constants are worked out in double and rounded once, as PyTorch does.
struct Step {
  std::uint8_t rule = kSumRule;  // Its row.
  std::uint8_t variant = 0;      // Each rule gives it its own meaning. 0 has the fastest kernel.
  StateDType state_dtype = StateDType::kFloat32;
  bool clips = false;
  bool uses[kStateSlots] = {};

  // A fresh slot is not read: it counts as its initial value. So state is never cleared, and
  // making it needs no work on the device that holds it.
  bool fresh[kStateSlots] = {};
  bool fresh_master = false;
  float initial_squares = 0;

  // Filled in from the settings of these names, before the rule's Prepare.
  float rescale = 1;
  float clip = 0;
  float sign = 1;  // -1 to maximize.
  float weight_decay = 0;
  float lr = 0;
  float eps = 0;

  float constants[5] = {};  // Each rule gives these its own meaning.
  std::uint32_t number = 0;

  void Set(int constant, double value) { constants[constant] = static_cast<float>(value); }
};

}  // namespace gradkv
