// What several rules share. See rules-inl.h.

template <class V>
struct State {
  V squares;
  V momentum;
  V extra;
};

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
GRADKV_RULE_FN V AverageSquares(V squares, float keep, float gain, V gradient) {
  return squares * Math::Splat(keep) + Math::Splat(gain) * gradient * gradient;
}

// The master copy counts only while the 16-bit weight is still its rounding; otherwise the
// user has edited that weight, and the edit wins.
template <class Math, class V>
GRADKV_RULE_FN V ChooseMaster(V master, V rounded_master, V weight) {
  return Math::IfEqual(rounded_master, weight, master, weight);
}
