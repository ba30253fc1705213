// torch.optim.Adam, and AdamW, which shrinks the weight in place of adding it to the gradient.
struct AdamRule {
  static constexpr unsigned kSlots = slot::kAll;
  enum : std::uint8_t { kMeanGain, kKeep, kGain, kBias, kShrink };

  static std::string_view Name(const Adam& /*o*/) { return "Adam"; }
  static std::string_view Name(const AdamW& /*o*/) { return "AdamW"; }
  template <class Settings>
  static void Prepare(const Settings& o, double t, Step& step) {
    constexpr bool kDecoupled = std::is_same_v<Settings, AdamW>;
    step.uses[slot::kSquares] = step.uses[slot::kMomentum] = true;
    step.uses[slot::kExtra] = o.amsgrad;
    step.lr = static_cast<float>(o.lr / (1 - std::pow(o.beta1, t)));
    step.Set(kMeanGain, 1 - o.beta1);
    step.Set(kKeep, o.beta2);
    step.Set(kGain, 1 - o.beta2);
    step.Set(kBias, std::sqrt(1 - std::pow(o.beta2, t)));
    step.Set(kShrink, kDecoupled ? 1 - o.lr * o.weight_decay : 1);
    if (kDecoupled) step.weight_decay = 0;
  }

  template <class Math, class V>
  static GRADKV_RULE_FN V Apply(const Step& step, V sum, V weight, State<V>& state) {
    const float* const c = step.constants;
    const V gradient = Condition<Math>(step, sum, weight);
    state.momentum = Lerp<Math>(state.momentum, gradient, c[kMeanGain]);
    V variance = state.squares = AverageSquares<Math>(state.squares, c[kKeep], c[kGain], gradient);
    if (step.uses[slot::kExtra]) {  // A NaN stays in the squares for good.
      variance = state.extra = Math::IfLess(variance, state.extra, state.extra, variance);
    }
    const V scale = Math::Sqrt(variance) / Math::Splat(c[kBias]) + Math::Splat(step.eps);
    return weight * Math::Splat(c[kShrink]) - Math::Splat(step.lr) * state.momentum / scale;
  }
};
