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
// torch.optim's rules follow its order of operations. Nothing is fused or approximated, so every
// processor gives the same bits.

// torch.lerp, whose choice of form decides between inf and NaN.
template <class Math, class V>
GRADKV_RULE_FN V Lerp(V from, V to, float weight) {
  return weight < 0.5F ? from + Math::Splat(weight) * (to - from)
                       : to - Math::Splat(1 - weight) * (to - from);
}

// Min and max would hide a NaN, so this compares and selects.
template <class Math, class V>
GRADKV_RULE_FN V Clamp(V value, float limit) {
  const V high = Math::Splat(limit);
  const V low = Math::Splat(-limit);
  return Math::IfLess(high, value, high, Math::IfLess(value, low, low, value));
}

template <class Math, class V>
GRADKV_RULE_FN V Decay(const Step& step, V gradient, V weight) {
  return step.weight_decay == 0 ? gradient : gradient + Math::Splat(step.weight_decay) * weight;
}

// The gradient that one of torch's rules sees.
template <class Math, class V>
GRADKV_RULE_FN V Condition(const Step& step, V sum, V weight) {
  V gradient = sum * Math::Splat(step.rescale);
  if (step.clips) gradient = Clamp<Math>(gradient, step.clip);
  return Decay<Math>(step, gradient * Math::Splat(step.sign), weight);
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

// MXNet's momentum holds the last move of the weight, lr included.
template <class Math, class V>
GRADKV_RULE_FN V MxnetSgdRule(const Step& step, V gradient, V weight, V& momentum) {
  const V descent = Math::Splat(step.lr) * Decay<Math>(step, gradient, weight);
  if (!step.uses[slot::kMomentum]) return weight - descent;
  const V mu = Math::Splat(step.momentum);
  const V kept = mu * momentum;
  momentum = kept - descent;
  weight = weight + (step.nesterov ? mu * momentum - descent : momentum);
  if (step.mxnet_rule == MxnetRule::kSgdDecayingLate) {
    momentum = kept - Math::Splat(step.lr) * Decay<Math>(step, gradient, weight);
  }
  return weight;
}

template <class Math, class V>
GRADKV_RULE_FN V MxnetRmsPropRule(const Step& step, V gradient, V weight, V& squares, V& momentum,
                                  V& mean) {
  const bool centered = step.uses[slot::kExtra];
  squares = AverageSquares<Math>(step, squares, gradient);
  V variance = squares;
  if (centered) {
    mean = mean * Math::Splat(step.squares_keep) + Math::Splat(step.squares_gain) * gradient;
    variance = squares - mean * mean;
  }
  const V descent =
      Math::Splat(step.lr) * (gradient / Math::Sqrt(variance + Math::Splat(step.eps)));
  if (centered) momentum = Math::Splat(step.momentum) * momentum - descent;
  weight = centered ? weight + momentum : weight - descent;
  return step.clips_weights ? Clamp<Math>(weight, step.weight_clip) : weight;
}

template <class Math, class V>
GRADKV_RULE_FN V MxnetAdamRule(const Step& step, V gradient, V weight, V& squares, V& momentum) {
  momentum = Math::Splat(step.momentum) * momentum + Math::Splat(step.momentum_gain) * gradient;
  squares = AverageSquares<Math>(step, squares, gradient);
  return weight - Math::Splat(step.lr) * momentum / (Math::Sqrt(squares) + Math::Splat(step.eps));
}

template <class Math, class V>
GRADKV_RULE_FN V MxnetAdaGradRule(const Step& step, V gradient, V weight, V& squares) {
  squares = squares + gradient * gradient;
  const V scaled = gradient / Math::Sqrt(squares + Math::Splat(step.eps));
  return weight - Math::Splat(step.lr) * Decay<Math>(step, scaled, weight);
}

template <class Math, class V>
GRADKV_RULE_FN V ApplyMxnetRule(const Step& step, V sum, V weight, V& squares, V& momentum,
                                V& extra) {
  const MxnetRule rule = step.mxnet_rule;
  V gradient = sum * Math::Splat(step.rescale);
  if (rule == MxnetRule::kRmsProp || rule == MxnetRule::kAdam) {
    gradient = Decay<Math>(step, gradient, weight);  // The others decay after clipping.
  }
  if (step.clips) gradient = Clamp<Math>(gradient, step.clip);
  if (rule == MxnetRule::kRmsProp) {
    return MxnetRmsPropRule<Math>(step, gradient, weight, squares, momentum, extra);
  }
  if (rule == MxnetRule::kAdam) {
    return MxnetAdamRule<Math>(step, gradient, weight, squares, momentum);
  }
  if (rule == MxnetRule::kAdaGrad) return MxnetAdaGradRule<Math>(step, gradient, weight, squares);
  return MxnetSgdRule<Math>(step, gradient, weight, momentum);
}

// Returns the new weight, and updates the state.
template <Rule kRule, class Math, class V>
GRADKV_RULE_FN V ApplyRule(const Step& step, V sum, V weight, V& squares, V& momentum, V& extra) {
  if constexpr (kRule == Rule::kAverage) {
    // With nothing carried, the old average may be garbage or infinite.
    if (step.weight_factor != 0) sum = sum + Math::Splat(step.weight_factor) * weight;
    return sum * Math::Splat(step.rescale);
  } else if constexpr (kRule == Rule::kMxnet) {
    return ApplyMxnetRule<Math>(step, sum, weight, squares, momentum, extra);
  } else {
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
}

// The master copy counts only while the 16-bit weight is still its rounding; otherwise the
// user has edited that weight, and the edit wins.
template <class Math, class V>
GRADKV_RULE_FN V ChooseMaster(V master, V rounded_master, V weight) {
  return Math::IfEqual(rounded_master, weight, master, weight);
}
