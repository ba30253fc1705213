// The update rules, each written once for every processor.
//
// Highway compiles code once per instruction set, so this file has no include guard and no
// namespace: a kernel includes it inside its own, after common/optim/step.h, with GRADKV_RULE_FN
// defined as its function qualifiers. `Math` supplies a number type V (a SIMD vector or a float)
// with + - * /, and:
//   V Splat(float)
//   V Sqrt(V)
//   V IfLess(V a, V b, V yes, V no)   `no` if either is NaN
//   V IfEqual(V a, V b, V yes, V no)  likewise
//
// Operations follow torch.optim's order, and nothing is fused or approximated, so every
// processor gives the same bits.

// torch.lerp, whose choice of form decides between inf and NaN.
template <class Math, class V>
GRADKV_RULE_FN V Lerp(V from, V to, float weight) {
  return weight < 0.5F ? from + Math::Splat(weight) * (to - from)
                       : to - Math::Splat(1 - weight) * (to - from);
}

// The gradient that a rule sees. Min and max would hide a NaN, so clipping compares and selects.
template <class Math, class V>
GRADKV_RULE_FN V Condition(const Step& step, V sum, V weight) {
  V gradient = sum * Math::Splat(step.rescale);
  if (step.clips) {
    const V high = Math::Splat(step.clip);
    const V low = Math::Splat(-step.clip);
    gradient = Math::IfLess(high, gradient, high, Math::IfLess(gradient, low, low, gradient));
  }
  gradient = gradient * Math::Splat(step.sign);
  return step.weight_decay == 0 ? gradient : gradient + Math::Splat(step.weight_decay) * weight;
}

template <class Math, class V>
GRADKV_RULE_FN V AverageSquares(const Step& step, V squares, V gradient) {
  return squares * Math::Splat(step.squares_keep) +
         Math::Splat(step.squares_gain) * gradient * gradient;
}

template <class Math, class V>
GRADKV_RULE_FN V SgdRule(const Step& step, V gradient, V weight, V& momentum) {
  if (step.uses[slot::kMomentum]) {
    const V mu = Math::Splat(step.momentum);
    momentum = step.fresh[slot::kMomentum]
                   ? gradient
                   : momentum * mu + Math::Splat(step.momentum_gain) * gradient;
    gradient = step.nesterov ? gradient + mu * momentum : momentum;
  }
  return weight - Math::Splat(step.lr) * gradient;
}

template <class Math, class V>
GRADKV_RULE_FN V RmsPropRule(const Step& step, V gradient, V weight, V& squares, V& momentum,
                             V& mean) {
  squares = AverageSquares<Math>(step, squares, gradient);
  V variance = squares;
  if (step.uses[slot::kExtra]) {
    mean = Lerp<Math>(mean, gradient, step.squares_gain);
    variance = squares - mean * mean;
  }
  const V scale = Math::Sqrt(variance) + Math::Splat(step.eps);
  if (!step.uses[slot::kMomentum]) return weight - Math::Splat(step.lr) * gradient / scale;
  momentum = momentum * Math::Splat(step.momentum) + gradient / scale;
  return weight - Math::Splat(step.lr) * momentum;
}

template <class Math, class V>
GRADKV_RULE_FN V AdamRule(const Step& step, V gradient, V weight, V& squares, V& momentum,
                          V& most) {
  momentum = Lerp<Math>(momentum, gradient, step.momentum_gain);
  squares = AverageSquares<Math>(step, squares, gradient);
  V variance = squares;
  if (step.uses[slot::kExtra]) {
    most = Math::IfLess(squares, most, most, squares);  // A NaN stays in `squares` for good.
    variance = most;
  }
  const V scale = Math::Sqrt(variance) / Math::Splat(step.squares_bias) + Math::Splat(step.eps);
  return weight * Math::Splat(step.weight_factor) - Math::Splat(step.lr) * momentum / scale;
}

template <class Math, class V>
GRADKV_RULE_FN V AdaGradRule(const Step& step, V gradient, V weight, V& squares) {
  squares = squares + gradient * gradient;
  return weight - Math::Splat(step.lr) * gradient / (Math::Sqrt(squares) + Math::Splat(step.eps));
}

// Returns the new weight, and updates the state.
template <Rule kRule, class Math, class V>
GRADKV_RULE_FN V ApplyRule(const Step& step, V sum, V weight, V& squares, V& momentum, V& extra) {
  const V gradient = Condition<Math>(step, sum, weight);
  if constexpr (kRule == Rule::kSgd) {
    return SgdRule<Math>(step, gradient, weight, momentum);
  } else if constexpr (kRule == Rule::kRmsProp) {
    return RmsPropRule<Math>(step, gradient, weight, squares, momentum, extra);
  } else if constexpr (kRule == Rule::kAdam) {
    return AdamRule<Math>(step, gradient, weight, squares, momentum, extra);
  } else {
    static_assert(kRule == Rule::kAdaGrad);
    return AdaGradRule<Math>(step, gradient, weight, squares);
  }
}

// The master copy counts only while the 16-bit weight is still its rounding; otherwise the
// user has edited that weight, and the edit wins.
template <class Math, class V>
GRADKV_RULE_FN V ChooseMaster(V master, V rounded_master, V weight) {
  return Math::IfEqual(rounded_master, weight, master, weight);
}
