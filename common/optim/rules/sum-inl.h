// No optimizer. The kernels store the sum as it is, and read no weights.
struct SumRule {
  static std::string_view Name(const Sum& /*o*/) { return "Sum"; }
  static void Prepare(const Sum& /*o*/, double /*t*/, Step& /*step*/) {}
};

// Stage::kReduce, whose "weights" are the average that was held before.
struct AverageRule {
  static constexpr unsigned kSlots = 0;
  enum : std::uint8_t { kCarry };

  template <class Math, class V>
  static GRADKV_RULE_FN V Apply(const Step& step, V sum, V weight, State<V>& /*state*/) {
    // With nothing carried, the old average may be garbage or infinite.
    if (step.constants[kCarry] != 0) sum = sum + Math::Splat(step.constants[kCarry]) * weight;
    return sum * Math::Splat(step.rescale);
  }
};
