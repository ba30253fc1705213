// One step of one rule, as the constants that its per-element maths needs.
#pragma once

#include <cstdint>

namespace gradkv {

// AdamW is Adam with `weight_factor` in place of `weight_decay`. kAverage is Stage::kReduce, whose
// "weights" are the average that was held before.
enum class Rule : std::uint8_t { kSum, kAverage, kSgd, kRmsProp, kAdam, kAdaGrad, kMxnet };

// Each Rule has a kernel for every format and instruction set, so MXNet's formulas share one.
enum class MxnetRule : std::uint8_t { kSgd, kSgdDecayingLate, kRmsProp, kAdam, kAdaGrad };

// A rule keeps up to three fp32 tensors of state, each in a slot of its own.
inline constexpr int kStateSlots = 3;
namespace slot {
inline constexpr int kSquares = 0;   // torch's square_avg, exp_avg_sq or sum.
inline constexpr int kMomentum = 1;  // momentum_buffer or exp_avg.
inline constexpr int kExtra = 2;     // grad_avg (centered) or max_exp_avg_sq (amsgrad).
}  // namespace slot

struct Step {
  Rule rule = Rule::kSum;
  bool uses[kStateSlots] = {};

  // A fresh slot is not read: it counts as its initial value. So state is never cleared, and
  // making it needs no work on the device that holds it.
  bool fresh[kStateSlots] = {};
  bool fresh_master = false;
  float initial_squares = 0;

  MxnetRule mxnet_rule = MxnetRule::kSgd;
  bool nesterov = false;
  bool clips = false;
  bool clips_weights = false;
  float rescale = 1;
  float clip = 0;
  float weight_clip = 0;
  float sign = 1;  // -1 to maximize.
  float weight_decay = 0;
  float weight_factor = 1;  // For kAverage, the workers' carries together.
  float lr = 0;             // With Adam's bias correction or AdaGrad's decay.
  float eps = 0;
  float momentum = 0;
  float momentum_gain = 1;  // 1 - dampening, or 1 - beta1.
  float squares_keep = 1;   // alpha or beta2.
  float squares_gain = 1;
  float squares_bias = 1;  // sqrt(1 - beta2^t).
};

}  // namespace gradkv
