// MXNet 1.9's formulas. Each row of the table has a kernel for every format and instruction set, so
// these share one.
struct MxnetRule {
  static constexpr unsigned kSlots = slot::kAll;
  enum Variant : std::uint8_t { kSgd, kRmsProp, kAdam, kAdaGrad };
  enum : std::uint8_t { kMomentum, kKeep, kWeightClip, kNesterov, kDecayLate };

  static std::string_view Name(const mxnet::SGD& /*o*/) { return "mxnet.SGD"; }
  static void Prepare(const mxnet::SGD& o, double /*t*/, Step& step) {
    step.uses[slot::kMomentum] = o.momentum != 0;
    step.Set(kMomentum, o.momentum);
    step.Set(kNesterov, o.nesterov ? 1 : 0);
    step.Set(kDecayLate, o.decay_late ? 1 : 0);
  }

  static std::string_view Name(const mxnet::RMSProp& /*o*/) { return "mxnet.RMSProp"; }
  static void Prepare(const mxnet::RMSProp& o, double /*t*/, Step& step) {
    step.variant = kRmsProp;
    step.uses[slot::kSquares] = true;
    step.uses[slot::kMomentum] = step.uses[slot::kExtra] = o.centered;
    step.Set(kMomentum, o.gamma2);
    step.Set(kKeep, o.gamma1);
    step.Set(kWeightClip,
             o.clip_weights <= std::numeric_limits<float>::max() ? o.clip_weights : -1);
  }

  static std::string_view Name(const mxnet::Adam& /*o*/) { return "mxnet.Adam"; }
  static void Prepare(const mxnet::Adam& o, double t, Step& step) {
    step.variant = kAdam;
    step.uses[slot::kSquares] = step.uses[slot::kMomentum] = true;
    step.Set(kMomentum, o.beta1);
    step.Set(kKeep, o.beta2);
    if (!o.correct_bias) return;
    step.lr =
        static_cast<float>(o.lr * std::sqrt(1 - std::pow(o.beta2, t)) / (1 - std::pow(o.beta1, t)));
  }

  static std::string_view Name(const mxnet::AdaGrad& /*o*/) { return "mxnet.AdaGrad"; }
  static void Prepare(const mxnet::AdaGrad& /*o*/, double /*t*/, Step& step) {
    step.variant = kAdaGrad;
    step.uses[slot::kSquares] = true;
  }

  template <class Math, class V>
  static GRADKV_RULE_FN V Apply(const Step& step, V sum, V weight, State<V>& state) {
    const bool decays_first = step.variant == kRmsProp || step.variant == kAdam;
    V gradient = sum * Math::Splat(step.rescale);
    if (decays_first) gradient = Decay<Math>(step, gradient, weight);
    if (step.clips) gradient = Clamp<Math>(gradient, step.clip);
    if (step.variant == kSgd) return ApplySgd<Math>(step, gradient, weight, state.momentum);
    const V lr = Math::Splat(step.lr);
    const V eps = Math::Splat(step.eps);
    if (step.variant == kAdaGrad) {
      state.squares = state.squares + gradient * gradient;
      return weight - lr * Decay<Math>(step, gradient / Math::Sqrt(state.squares + eps), weight);
    }

    // MXNet rounds a decay before it takes it from 1, which moves 1 - 0.999 in the fifth digit.
    const float keep = step.constants[kKeep];
    const float mu = step.constants[kMomentum];
    V variance = state.squares = AverageSquares<Math>(state.squares, keep, 1 - keep, gradient);
    if (step.variant == kAdam) {
      state.momentum = Math::Splat(mu) * state.momentum + Math::Splat(1 - mu) * gradient;
      return weight - lr * state.momentum / (Math::Sqrt(variance) + eps);
    }
    const bool centered = step.uses[slot::kExtra];
    if (centered) {
      state.extra = state.extra * Math::Splat(keep) + Math::Splat(1 - keep) * gradient;
      variance = variance - state.extra * state.extra;
    }
    const V descent = lr * (gradient / Math::Sqrt(variance + eps));
    if (centered) state.momentum = Math::Splat(mu) * state.momentum - descent;
    weight = centered ? weight + state.momentum : weight - descent;
    const float limit = step.constants[kWeightClip];
    return limit < 0 ? weight : Clamp<Math>(weight, limit);
  }

  // Its momentum holds the last move of the weight, lr included.
  template <class Math, class V>
  static GRADKV_RULE_FN V ApplySgd(const Step& step, V gradient, V weight, V& momentum) {
    const V descent = Math::Splat(step.lr) * Decay<Math>(step, gradient, weight);
    if (!step.uses[slot::kMomentum]) return weight - descent;
    const V mu = Math::Splat(step.constants[kMomentum]);
    const V kept = mu * momentum;
    momentum = kept - descent;
    weight = weight + (step.constants[kNesterov] != 0 ? mu * momentum - descent : momentum);
    if (step.constants[kDecayLate] != 0) {
      momentum = kept - Math::Splat(step.lr) * Decay<Math>(step, gradient, weight);
    }
    return weight;
  }
};
