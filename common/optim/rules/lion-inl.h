// Lion, from "Symbolic Discovery of Optimization Algorithms" (Chen et al., 2023): every weight
// moves by lr, against the sign of a mix of its momentum and its gradient.
struct LionRule {
  static constexpr unsigned kSlots = 1U << slot::kMomentum;
  enum : std::uint8_t { kMixKeep, kMixGain, kKeep, kGain, kShrink };

  static std::string_view Name(const Lion& /*o*/) { return "Lion"; }
  static void Prepare(const Lion& o, double /*t*/, Step& step) {
    step.uses[slot::kMomentum] = true;
    step.Set(kMixKeep, o.beta1);
    step.Set(kMixGain, 1 - o.beta1);
    step.Set(kKeep, o.beta2);
    step.Set(kGain, 1 - o.beta2);
    step.Set(kShrink, 1 - o.lr * o.weight_decay);
    step.weight_decay = 0;
  }

  template <class Math, class V>
  static GRADKV_RULE_FN V Apply(const Step& step, V sum, V weight, State<V>& state) {
    const float* const c = step.constants;
    const V gradient = Condition<Math>(step, sum, weight);
    const V mix = state.momentum * Math::Splat(c[kMixKeep]) + gradient * Math::Splat(c[kMixGain]);
    state.momentum = state.momentum * Math::Splat(c[kKeep]) + gradient * Math::Splat(c[kGain]);
    const V zero = Math::Splat(0);  // Also for a NaN, as in torch.sign.
    const V move = Math::IfLess(zero, mix, Math::Splat(step.lr),
                                Math::IfLess(mix, zero, Math::Splat(-step.lr), zero));
    return weight * Math::Splat(c[kShrink]) - move;
  }
};
