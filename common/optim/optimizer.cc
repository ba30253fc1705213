#include "common/optim/optimizer.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "common/core/error.h"

namespace gradkv {
namespace {

// What the field must be, or nothing if it is in range. Comparisons are false for NaN.
std::string_view Requirement(std::string_view field, double value, bool any_sign) {
  if (field.starts_with("clip_")) return value > 0 ? "" : "above 0";
  if (any_sign) value = std::abs(value);
  if (field == "beta1" || field == "beta2") return value >= 0 && value < 1 ? "" : "in [0, 1)";
  const bool finite = std::abs(value) <= std::numeric_limits<float>::max();
  if (any_sign || field == "rescale_grad" || field == "dampening") return finite ? "" : "finite";
  return finite && value >= 0 ? "" : "finite and at least 0";
}

void CheckFields(const Optimizer& optimizer, bool any_sign) {
  const auto check = [&]<typename Field>(std::string_view name, Field value) {
    if constexpr (std::is_same_v<Field, double>) {
      if (const std::string_view needed = Requirement(name, value, any_sign); !needed.empty()) {
        throw MakeError(ErrorCode::kInvalidArgument, "{}: {} is {}, but must be {}.",
                        RuleName(optimizer), name, value, needed);
      }
    }
  };
  std::visit([&](const auto& o) { ForEachField(o, check); }, optimizer);
}

// Constants are worked out in double and rounded once, as PyTorch does.
float Round(double value) { return static_cast<float>(value); }

template <typename T>
Step CommonStep(Rule rule, const T& o) {
  Step step;
  step.rule = rule;
  step.rescale = Round(o.rescale_grad);
  step.clips = o.clip_gradient <= std::numeric_limits<float>::max();
  step.clip = step.clips ? Round(o.clip_gradient) : 0;
  if constexpr (requires { o.maximize; }) step.sign = o.maximize ? -1 : 1;
  step.weight_decay = Round(o.weight_decay);
  step.lr = Round(o.lr);
  if constexpr (requires { o.eps; }) {
    step.uses[slot::kSquares] = true;
    step.eps = Round(o.eps);
  }
  if constexpr (requires { o.momentum; }) {
    step.uses[slot::kMomentum] = o.momentum != 0;
    step.momentum = Round(o.momentum);
  }
  return step;
}

template <typename T>
Step AdamStep(const T& o, double t) {
  Step step = CommonStep(Rule::kAdam, o);
  step.uses[slot::kMomentum] = true;
  step.uses[slot::kExtra] = o.amsgrad;
  step.momentum_gain = Round(1 - o.beta1);
  step.squares_keep = Round(o.beta2);
  step.squares_gain = Round(1 - o.beta2);
  step.squares_bias = Round(std::sqrt(1 - std::pow(o.beta2, t)));
  step.lr = Round(o.lr / (1 - std::pow(o.beta1, t)));
  return step;
}

template <typename T>
Step MxnetStep(MxnetRule rule, const T& o) {
  Step step = CommonStep(Rule::kMxnet, o);
  step.mxnet_rule = rule;
  return step;
}

struct StepMaker {
  double t;

  Step operator()(const Sum& /*unused*/) const { return {}; }

  Step operator()(const SGD& o) const {
    Step step = CommonStep(Rule::kSgd, o);
    step.momentum_gain = Round(1 - o.dampening);
    step.nesterov = o.nesterov;
    return step;
  }

  Step operator()(const RMSProp& o) const {
    Step step = CommonStep(Rule::kRmsProp, o);
    step.uses[slot::kExtra] = o.centered;
    step.squares_keep = Round(o.alpha);
    step.squares_gain = Round(1 - o.alpha);
    return step;
  }

  Step operator()(const Adam& o) const { return AdamStep(o, t); }

  Step operator()(const AdamW& o) const {
    Step step = AdamStep(o, t);
    step.weight_decay = 0;
    step.weight_factor = Round(1 - o.lr * o.weight_decay);
    return step;
  }

  Step operator()(const AdaGrad& o) const {
    Step step = CommonStep(Rule::kAdaGrad, o);
    step.initial_squares = Round(o.initial_accumulator_value);
    step.lr = Round(o.lr / (1 + (t - 1) * o.lr_decay));
    return step;
  }

  Step operator()(const mxnet::SGD& o) const {
    Step step = MxnetStep(o.decay_late ? MxnetRule::kSgdDecayingLate : MxnetRule::kSgd, o);
    step.nesterov = o.nesterov;
    return step;
  }

  // MXNet rounds a decay before it takes it from 1, which moves 1 - 0.999 in the fifth digit.
  Step operator()(const mxnet::RMSProp& o) const {
    Step step = MxnetStep(MxnetRule::kRmsProp, o);
    step.uses[slot::kMomentum] = step.uses[slot::kExtra] = o.centered;
    step.momentum = Round(o.gamma2);
    step.squares_keep = Round(o.gamma1);
    step.squares_gain = 1 - step.squares_keep;
    step.clips_weights = o.clip_weights <= std::numeric_limits<float>::max();
    step.weight_clip = step.clips_weights ? Round(o.clip_weights) : 0;
    return step;
  }

  Step operator()(const mxnet::Adam& o) const {
    Step step = MxnetStep(MxnetRule::kAdam, o);
    step.uses[slot::kMomentum] = true;
    step.momentum = Round(o.beta1);
    step.momentum_gain = 1 - step.momentum;
    step.squares_keep = Round(o.beta2);
    step.squares_gain = 1 - step.squares_keep;
    if (o.correct_bias) {
      step.lr = Round(o.lr * std::sqrt(1 - std::pow(o.beta2, t)) / (1 - std::pow(o.beta1, t)));
    }
    return step;
  }

  Step operator()(const mxnet::AdaGrad& o) const { return MxnetStep(MxnetRule::kAdaGrad, o); }
};

template <typename T>
std::vector<std::string> Fields(const T& o) {
  std::vector<std::string> fields;
  ForEachField(o, [&](std::string_view name, auto value) {
    fields.push_back(fmt::format("{}={}", name, value));
  });
  return fields;
}

template <std::size_t... kIndex>
constexpr auto EachRule(std::index_sequence<kIndex...> /*unused*/) {
  return std::array{Optimizer(std::in_place_index<kIndex>)...};
}

}  // namespace

std::string_view RuleName(const Optimizer& optimizer) {
  constexpr std::array<std::string_view, std::variant_size_v<Optimizer>> kNames = {
      "Sum",     "SGD",       "RMSProp",       "Adam",       "AdamW",
      "AdaGrad", "mxnet.SGD", "mxnet.RMSProp", "mxnet.Adam", "mxnet.AdaGrad"};
  return kNames[optimizer.index()];
}

std::optional<Optimizer> RuleNamed(std::string_view name) {
  static constexpr auto kRules =
      EachRule(std::make_index_sequence<std::variant_size_v<Optimizer>>());
  for (const Optimizer& rule : kRules) {
    if (RuleName(rule) == name) return rule;
  }
  return std::nullopt;
}

std::string Describe(const Optimizer& optimizer) {
  std::vector<std::string> changed;
  std::visit(
      [&]<typename T>(const T& o) {
        const std::vector<std::string> fields = Fields(o);
        const std::vector<std::string> defaults = Fields(T{});
        for (std::size_t i = 0; i < fields.size(); ++i) {
          if (fields[i] != defaults[i] || fields[i].starts_with("lr="))
            changed.push_back(fields[i]);
        }
      },
      optimizer);
  return fmt::format("{}({})", RuleName(optimizer), fmt::join(changed, ", "));
}

void ValidateScheduled(const Optimizer& optimizer) { CheckFields(optimizer, /*any_sign=*/true); }

void Validate(const Optimizer& optimizer) {
  CheckFields(optimizer, /*any_sign=*/false);
  const auto* sgd = std::get_if<SGD>(&optimizer);
  if (sgd != nullptr && sgd->nesterov && (sgd->momentum == 0 || sgd->dampening != 0)) {
    throw Error(ErrorCode::kInvalidArgument,
                "SGD: nesterov needs a momentum above 0 and a dampening of 0.");
  }
}

bool HasMasterWeights(const Optimizer& optimizer) {
  return std::visit(
      [](const auto& o) {
        if constexpr (requires { o.master_weights; }) return o.master_weights;
        return false;
      },
      optimizer);
}

bool SameRule(const Optimizer& a, const Optimizer& b) {
  return a.index() == b.index() && HasMasterWeights(a) == HasMasterWeights(b);
}

bool KeepsMoreState(const Optimizer& next, const Optimizer& last) {
  if (next == last) return false;
  return !std::ranges::equal(MakeStep(next, 1).uses, MakeStep(last, 1).uses, std::less_equal());
}

Step MakeStep(const Optimizer& optimizer, std::uint64_t t) {
  return std::visit(StepMaker{static_cast<double>(t)}, optimizer);
}

}  // namespace gradkv
