// The optimizers that tests go through.
#pragma once

#include <type_traits>
#include <variant>
#include <vector>

#include "gradkv/optimizer.h"

namespace gradkv::conformance {

// Each option is far enough from its default to move the result. Where weight decay can cancel a
// gradient, a large eps keeps the quotient from magnifying fp32's rounding.
inline std::vector<Optimizer> EveryOption() {
  return {
      SGD{},
      SGD{.lr = 0.1, .momentum = 0.9},
      SGD{.lr = 0.1, .momentum = 0.8, .dampening = 0.3, .weight_decay = 0.1},
      SGD{.lr = 0.1, .momentum = 0.8, .nesterov = true},
      SGD{.lr = 0.1,
          .weight_decay = 0.1,
          .maximize = true,
          .rescale_grad = 0.5,
          .clip_gradient = 1},
      RMSProp{},
      RMSProp{.lr = 0.1, .alpha = 0.8, .eps = 0.1, .weight_decay = 0.1},
      RMSProp{.lr = 0.1, .alpha = 0.8, .centered = true},
      RMSProp{.lr = 0.1, .momentum = 0.7},
      RMSProp{.momentum = 0.7,
              .centered = true,
              .maximize = true,
              .rescale_grad = 0.5,
              .clip_gradient = 1},
      Adam{},
      Adam{.lr = 0.1, .beta1 = 0.6, .beta2 = 0.7, .eps = 0.1, .weight_decay = 0.1},
      Adam{.lr = 0.1, .beta2 = 0.5, .amsgrad = true},
      Adam{.lr = 0.1, .maximize = true, .rescale_grad = 0.5, .clip_gradient = 1},
      AdamW{.lr = 0.1},
      AdamW{
          .lr = 0.1, .beta1 = 0.6, .beta2 = 0.5, .eps = 0.1, .weight_decay = 0.3, .amsgrad = true},
      AdamW{.lr = 0.1, .maximize = true, .rescale_grad = 0.5, .clip_gradient = 1},
      AdaGrad{},
      AdaGrad{.lr = 0.1,
              .lr_decay = 0.5,
              .weight_decay = 0.1,
              .initial_accumulator_value = 2,
              .eps = 0.1},
      AdaGrad{.lr = 0.1, .maximize = true, .rescale_grad = 0.5, .clip_gradient = 1},
      mxnet::SGD{.lr = 0.1, .weight_decay = 0.1, .rescale_grad = 0.5, .clip_gradient = 1},
      mxnet::SGD{.lr = 0.1, .momentum = 0.8},
      mxnet::SGD{
          .lr = 0.1, .momentum = 0.8, .weight_decay = 0.1, .nesterov = true, .decay_late = true},
      mxnet::RMSProp{.lr = 0.1, .eps = 0.1, .weight_decay = 0.1, .clip_gradient = 1},
      mxnet::RMSProp{.lr = 0.1, .gamma1 = 0.8, .gamma2 = 0.6, .centered = true, .clip_weights = 3},
      mxnet::Adam{.lr = 0.1, .beta1 = 0.6, .eps = 0.1, .weight_decay = 0.1, .clip_gradient = 1},
      mxnet::Adam{.lr = 0.1, .beta2 = 0.7, .correct_bias = false},
      mxnet::AdaGrad{.lr = 0.1, .eps = 0.1, .weight_decay = 0.1, .clip_gradient = 1},
      // With these betas the sign is exact, where rounding could otherwise flip it.
      Lion{.lr = 0.1, .beta1 = 0.75, .beta2 = 0.5, .weight_decay = 0.3},
      Lion{.lr = 0.1, .beta1 = 0.5, .beta2 = 0.75, .maximize = true, .clip_gradient = 1},
  };
}

inline std::vector<Optimizer> EachRule(bool master = false, double clip = kNoClip) {
  return {
      SGD{.lr = 0.1, .momentum = 0.9, .clip_gradient = clip, .master_weights = master},
      RMSProp{.lr = 0.1,
              .momentum = 0.5,
              .centered = true,
              .clip_gradient = clip,
              .master_weights = master},
      Adam{.lr = 0.1,
           .beta2 = 0.5,
           .amsgrad = true,
           .clip_gradient = clip,
           .master_weights = master},
      AdamW{.lr = 0.1, .weight_decay = 0.1, .clip_gradient = clip, .master_weights = master},
      AdaGrad{.lr = 0.1, .lr_decay = 0.1, .clip_gradient = clip, .master_weights = master},
  };
}

inline bool HasMaster(const Optimizer& optimizer) {
  return std::visit(
      []<typename Rule>(const Rule& rule) {
        if constexpr (std::is_same_v<Rule, Sum>) {
          return false;
        } else {
          return rule.master_weights;
        }
      },
      optimizer);
}

inline std::vector<Optimizer> NarrowRules() {
  std::vector<Optimizer> rules;
  for (const StateDType dtype : {StateDType::kBFloat16, StateDType::k8Bit}) {
    rules.insert(rules.end(),
                 {SGD{.lr = 0.1, .momentum = 0.9, .state_dtype = dtype},
                  AdamW{.lr = 0.1, .amsgrad = true, .master_weights = true, .state_dtype = dtype},
                  AdaGrad{.initial_accumulator_value = 0.1, .state_dtype = dtype}});
  }
  return rules;
}

}  // namespace gradkv::conformance
