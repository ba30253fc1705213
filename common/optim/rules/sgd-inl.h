// torch.optim.SGD. Variant 1 is Nesterov's.
struct SgdRule {
  static constexpr unsigned kSlots = 1U << slot::kMomentum;
  enum : std::uint8_t { kKeep, kGain };

  static std::string_view Name(const SGD& /*o*/) { return "SGD"; }
  static void Prepare(const SGD& o, double /*t*/, Step& step) {
    step.uses[slot::kMomentum] = o.momentum != 0;
    step.variant = o.nesterov ? 1 : 0;
    step.Set(kKeep, o.momentum);
    step.Set(kGain, 1 - o.dampening);
  }

  template <class Math, class V>
  static GRADKV_RULE_FN V Apply(const Step& step, V sum, V weight, State<V>& state) {
    V gradient = Condition<Math>(step, sum, weight);
    if (step.uses[slot::kMomentum]) {
      const V mu = Math::Splat(step.constants[kKeep]);
      state.momentum = step.fresh[slot::kMomentum]
                           ? gradient
                           : state.momentum * mu + Math::Splat(step.constants[kGain]) * gradient;
      gradient = step.variant == 1 ? gradient + mu * state.momentum : state.momentum;
    }
    return weight - Math::Splat(step.lr) * gradient;
  }
};
