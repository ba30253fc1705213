// What the engine needs to know about the public optimizer structs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "common/optim/step.h"
#include "gradkv/optimizer.h"

namespace gradkv {

// Calls visit(name, field) for each hyperparameter of one of Optimizer's alternatives.
template <typename T, typename Visitor>
void ForEachField(T& o, Visitor&& visit) {
#define GRADKV_FIELD(name) \
  if constexpr (requires { o.name; }) visit(std::string_view(#name), o.name)
  GRADKV_FIELD(lr);
  GRADKV_FIELD(lr_decay);
  GRADKV_FIELD(alpha);
  GRADKV_FIELD(beta1);
  GRADKV_FIELD(beta2);
  GRADKV_FIELD(gamma1);
  GRADKV_FIELD(gamma2);
  GRADKV_FIELD(eps);
  GRADKV_FIELD(momentum);
  GRADKV_FIELD(dampening);
  GRADKV_FIELD(weight_decay);
  GRADKV_FIELD(initial_accumulator_value);
  GRADKV_FIELD(nesterov);
  GRADKV_FIELD(decay_late);
  GRADKV_FIELD(centered);
  GRADKV_FIELD(amsgrad);
  GRADKV_FIELD(correct_bias);
  GRADKV_FIELD(maximize);
  GRADKV_FIELD(clip_weights);
  GRADKV_FIELD(rescale_grad);
  GRADKV_FIELD(clip_gradient);
  GRADKV_FIELD(master_weights);
  GRADKV_FIELD(state_dtype);
  GRADKV_FIELD(row_wise);
#undef GRADKV_FIELD
}

std::string_view RuleName(const Optimizer& optimizer);

// Each with its defaults.
std::span<const Optimizer> AllRules();
std::optional<Optimizer> RuleNamed(std::string_view name);

// "SGD(lr=0.1, momentum=0.9)": the rule, and each field that is not at its default.
std::string Describe(const Optimizer& optimizer);

// Throws kInvalidArgument, naming the first field that is out of range.
void Validate(const Optimizer& optimizer);

// The same for one that a schedule has changed: only what no step can be taken with is refused.
void ValidateScheduled(const Optimizer& optimizer);

bool HasMasterWeights(const Optimizer& optimizer);
bool IsRowWise(const Optimizer& optimizer);
StateDType StateDTypeOf(const Optimizer& optimizer);
void SetStateDType(Optimizer& optimizer, StateDType dtype);  // If it has that setting.

// "fp32", "bf16" and "8bit". Parsing takes "float32" and "bfloat16" too, or throws
// kInvalidArgument.
std::string_view StateDTypeName(StateDType dtype);
StateDType ParseStateDType(std::string_view name, std::string_view what);

// True if one can replace the other and keep the state.
bool SameRule(const Optimizer& a, const Optimizer& b);

// True if `next` keeps state that `last` does not.
bool KeepsMoreState(const Optimizer& next, const Optimizer& last);

// The constants of a key's step number `t`, counted from 1.
Step MakeStep(const Optimizer& optimizer, std::uint64_t t);
// Takes the mean of the sum and `carry` times the weights.
Step AveragingStep(int workers, double carry);

}  // namespace gradkv
