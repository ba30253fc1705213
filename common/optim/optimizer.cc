#include "common/optim/optimizer.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "common/core/error.h"
#include "common/optim/narrow_state.h"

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
  if (IsRowWise(optimizer) && StateDTypeOf(optimizer) != StateDType::kFloat32) {
    throw Error(ErrorCode::kInvalidArgument,
                "row-wise Adagrad keeps one float32 for each row. Leave out state_dtype.");
  }
  const auto* const rmsprop = std::get_if<RMSProp>(&optimizer);
  if (rmsprop != nullptr && rmsprop->centered && rmsprop->state_dtype != StateDType::kFloat32) {
    throw Error(ErrorCode::kInvalidArgument,
                "RMSProp: centered takes the root of a difference of its state, which rounding can "
                "make negative. Leave out centered or state_dtype.");
  }
}

#undef GRADKV_RULE_FN
#define GRADKV_RULE_FN inline
#include "common/optim/rules-inl.h"

// Calls visit(row, number) with the row that serves these settings.
template <typename Settings, typename Visitor, typename Row, typename... Rest>
auto WithRow(const Settings& o, const Visitor& visit, RuleTable<Row, Rest...> /*rows*/,
             std::uint8_t number = 0) {
  if constexpr (requires { Row::Name(o); }) {
    return visit(Row(), number);
  } else {
    return WithRow(o, visit, RuleTable<Rest...>(), number + 1);
  }
}

template <typename Settings>
Step StepOf(const Settings& o, std::uint64_t t) {
  Step step;
  if constexpr (requires { o.lr; }) {
    step.rescale = static_cast<float>(o.rescale_grad);
    step.clips = o.clip_gradient <= std::numeric_limits<float>::max();
    step.clip = step.clips ? static_cast<float>(o.clip_gradient) : 0;
    step.weight_decay = static_cast<float>(o.weight_decay);
    step.lr = static_cast<float>(o.lr);
  }
  if constexpr (requires { o.maximize; }) step.sign = o.maximize ? -1 : 1;
  if constexpr (requires { o.eps; }) step.eps = static_cast<float>(o.eps);
  const auto prepare = [&](auto row, std::uint8_t number) {
    step.rule = number;
    row.Prepare(o, static_cast<double>(t), step);
  };
  WithRow(o, prepare, Rules());
  if constexpr (requires { o.state_dtype; }) {
    if (std::ranges::count(step.uses, true) > 0) step.state_dtype = o.state_dtype;
  }
  step.number = static_cast<std::uint32_t>(t);
  if (step.state_dtype != StateDType::kFloat32) {  // So it is the same whether stored or not.
    const unsigned shift = step.state_dtype == StateDType::k8Bit ? narrow::kLevelShift : 16;
    const auto bits = std::bit_cast<std::uint32_t>(step.initial_squares);
    step.initial_squares = std::bit_cast<float>(narrow::Round(bits, narrow::kSign, shift) << shift);
  }
  return step;
}

template <typename T>
std::vector<std::string> Fields(const T& o) {
  std::vector<std::string> fields;
  ForEachField(o, [&](std::string_view name, auto value) {
    if constexpr (std::is_enum_v<decltype(value)>) {
      fields.push_back(fmt::format("{}={}", name, StateDTypeName(value)));
    } else {
      fields.push_back(fmt::format("{}={}", name, value));
    }
  });
  return fields;
}

template <std::size_t... kIndex>
constexpr auto EachRule(std::index_sequence<kIndex...> /*unused*/) {
  return std::array{Optimizer(std::in_place_index<kIndex>)...};
}

}  // namespace

std::string_view RuleName(const Optimizer& optimizer) {
  const auto name = [](const auto& o) {
    return WithRow(o, [&](auto row, std::uint8_t /*number*/) { return row.Name(o); }, Rules());
  };
  return std::visit(name, optimizer);
}

std::span<const Optimizer> AllRules() {
  static constexpr auto kRules =
      EachRule(std::make_index_sequence<std::variant_size_v<Optimizer>>());
  return kRules;
}

std::optional<Optimizer> RuleNamed(std::string_view name) {
  const auto found = std::ranges::find(AllRules(), name, RuleName);
  return found == AllRules().end() ? std::nullopt : std::optional(*found);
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

bool IsRowWise(const Optimizer& optimizer) {
  const auto* const adagrad = std::get_if<AdaGrad>(&optimizer);
  return adagrad != nullptr && adagrad->row_wise;
}

StateDType StateDTypeOf(const Optimizer& optimizer) {
  return std::visit(
      [](const auto& o) {
        if constexpr (requires { o.state_dtype; }) return o.state_dtype;
        return StateDType::kFloat32;
      },
      optimizer);
}

void SetStateDType(Optimizer& optimizer, StateDType dtype) {
  std::visit(
      [dtype](auto& o) {
        if constexpr (requires { o.state_dtype; }) o.state_dtype = dtype;
      },
      optimizer);
}

std::string_view StateDTypeName(StateDType dtype) {
  return std::array{"fp32", "bf16", "8bit"}.at(static_cast<std::size_t>(dtype));
}

StateDType ParseStateDType(std::string_view name, std::string_view what) {
  if (name == "fp32" || name == "float32") return StateDType::kFloat32;
  if (name == "bf16" || name == "bfloat16") return StateDType::kBFloat16;
  if (name == "8bit") return StateDType::k8Bit;
  throw MakeError(ErrorCode::kInvalidArgument, "{} is {}. Choose fp32, bf16 or 8bit.", what,
                  Quote(name));
}

bool SameRule(const Optimizer& a, const Optimizer& b) {
  return a.index() == b.index() && HasMasterWeights(a) == HasMasterWeights(b) &&
         StateDTypeOf(a) == StateDTypeOf(b) && IsRowWise(a) == IsRowWise(b);
}

bool KeepsMoreState(const Optimizer& next, const Optimizer& last) {
  if (next == last) return false;
  return !std::ranges::equal(MakeStep(next, 1).uses, MakeStep(last, 1).uses, std::less_equal());
}

Step MakeStep(const Optimizer& optimizer, std::uint64_t t) {
  return std::visit([t](const auto& o) { return StepOf(o, t); }, optimizer);
}

Step AveragingStep(int workers, double carry) {
  Step step{.rule = kAverageRule, .rescale = static_cast<float>(1.0 / workers)};
  step.Set(AverageRule::kCarry, carry);
  return step;
}

}  // namespace gradkv
