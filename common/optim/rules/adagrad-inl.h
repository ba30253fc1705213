// torch.optim.Adagrad.
struct AdaGradRule {
  static constexpr unsigned kSlots = 1U << slot::kSquares;

  static std::string_view Name(const AdaGrad& /*o*/) { return "AdaGrad"; }
  static void Prepare(const AdaGrad& o, double t, Step& step) {
    step.uses[slot::kSquares] = true;
    step.initial_squares = static_cast<float>(o.initial_accumulator_value);
    step.lr = static_cast<float>(o.lr / (1 + (t - 1) * o.lr_decay));
  }

  template <class Math, class V>
  static GRADKV_RULE_FN V Apply(const Step& step, V sum, V weight, State<V>& state) {
    const V gradient = Condition<Math>(step, sum, weight);
    state.squares = state.squares + gradient * gradient;
    const V scale = Math::Sqrt(state.squares) + Math::Splat(step.eps);
    return weight - Math::Splat(step.lr) * gradient / scale;
  }
};
