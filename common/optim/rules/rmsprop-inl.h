// torch.optim.RMSprop. When it is centered, the extra slot has the mean gradient.
struct RmsPropRule {
  static constexpr unsigned kSlots = slot::kAll;
  enum : std::uint8_t { kKeep, kGain, kMomentum };

  static std::string_view Name(const RMSProp& /*o*/) { return "RMSProp"; }
  static void Prepare(const RMSProp& o, double /*t*/, Step& step) {
    step.uses[slot::kSquares] = true;
    step.uses[slot::kMomentum] = o.momentum != 0;
    step.uses[slot::kExtra] = o.centered;
    step.Set(kKeep, o.alpha);
    step.Set(kGain, 1 - o.alpha);
    step.Set(kMomentum, o.momentum);
  }

  template <class Math, class V>
  static GRADKV_RULE_FN V Apply(const Step& step, V sum, V weight, State<V>& state) {
    const float* const c = step.constants;
    const V gradient = Condition<Math>(step, sum, weight);
    V variance = state.squares = AverageSquares<Math>(state.squares, c[kKeep], c[kGain], gradient);
    if (step.uses[slot::kExtra]) {
      state.extra = Lerp<Math>(state.extra, gradient, c[kGain]);
      variance = variance - state.extra * state.extra;
    }
    const V scale = Math::Sqrt(variance) + Math::Splat(step.eps);
    if (!step.uses[slot::kMomentum]) return weight - Math::Splat(step.lr) * gradient / scale;
    state.momentum = state.momentum * Math::Splat(c[kMomentum]) + gradient / scale;
    return weight - Math::Splat(step.lr) * state.momentum;
  }
};
