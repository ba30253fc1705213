#include "proto/convert.h"

#include <vector>

#include "common/core/text.h"
#include "common/optim/optimizer.h"
#include "proto/contract.h"
#include "proto/payload.h"

namespace gradkv::wire {
namespace {

static_assert(static_cast<int>(DType::kFloat32) + 1 == v1::DTYPE_FLOAT32 &&
              static_cast<int>(DType::kUInt64) + 1 == v1::DTYPE_UINT64);
static_assert(static_cast<int>(Array::kAverage) == v1::Runs::ARRAY_AVERAGE &&
              static_cast<int>(Stage::kApplyHeld) == v1::Part::STAGE_APPLY);

Optimizer DefaultsOf(std::string_view rule) {
  if (const auto optimizer = RuleNamed(rule)) return *optimizer;
  throw Malformed("{} is not a rule", Quote(rule.substr(0, 64)));
}

}  // namespace

v1::DType Encode(DType dtype) { return static_cast<v1::DType>(static_cast<int>(dtype) + 1); }

DType Decode(v1::DType dtype) {
  if (dtype < v1::DTYPE_FLOAT32 || dtype > v1::DTYPE_UINT64) {
    throw Malformed("{} is not a dtype", static_cast<int>(dtype));
  }
  return static_cast<DType>(dtype - 1);
}

v1::Optimizer Encode(const Optimizer& optimizer) {
  v1::Optimizer message;
  message.set_rule(std::string(RuleName(optimizer)));
  std::vector<double> defaults;
  const auto note = [&defaults](std::string_view /*name*/, auto value) {
    defaults.push_back(static_cast<double>(value));
  };
  std::size_t field = 0;
  const auto add = [&](std::string_view name, auto value) {
    if (static_cast<double>(value) == defaults[field++]) return;
    v1::Optimizer::Setting& setting = *message.add_settings();
    setting.set_name(std::string(name));
    setting.set_value(static_cast<double>(value));
  };
  std::visit(
      [&]<typename Rule>(const Rule& rule) {
        const Rule plain{};
        ForEachField(plain, note);
        ForEachField(rule, add);
      },
      optimizer);
  return message;
}

Optimizer Decode(const v1::Optimizer& message) {
  Optimizer optimizer = DefaultsOf(message.rule());
  for (const v1::Optimizer::Setting& setting : message.settings()) {
    bool known = false;
    const auto set = [&]<typename Field>(std::string_view name, Field& field) {
      if (name != setting.name()) return;
      if constexpr (std::is_enum_v<Field>) {
        if (!(setting.value() >= 0 && setting.value() <= static_cast<int>(StateDType::k8Bit)))
          return;
      }
      field = static_cast<Field>(setting.value());
      known = true;
    };
    std::visit([&set](auto& rule) { ForEachField(rule, set); }, optimizer);
    if (!known) {
      throw Malformed("{} has no setting {}", message.rule(), Quote(setting.name().substr(0, 64)));
    }
  }
  ValidateScheduled(optimizer);
  return optimizer;
}

v1::Initializer Encode(const Initializer& initializer) {
  v1::Initializer message;
  if (const auto* const normal = std::get_if<Normal>(&initializer)) {
    message.set_kind(v1::Initializer::KIND_NORMAL);
    message.set_center(normal->mean);
    message.set_spread(normal->std);
    message.set_seed(normal->seed);
  } else if (const auto* const uniform = std::get_if<Uniform>(&initializer)) {
    message.set_kind(v1::Initializer::KIND_UNIFORM);
    message.set_spread(uniform->scale);
    message.set_seed(uniform->seed);
  } else {
    message.set_kind(v1::Initializer::KIND_CONSTANT);
    message.set_center(std::get<Constant>(initializer).value);
  }
  return message;
}

Initializer Decode(const v1::Initializer& message) {
  switch (message.kind()) {
    case v1::Initializer::KIND_CONSTANT:
      return Constant{message.center()};
    case v1::Initializer::KIND_UNIFORM:
      return Uniform{message.spread(), message.seed()};
    case v1::Initializer::KIND_NORMAL:
      return Normal{message.spread(), message.center(), message.seed()};
    default:
      throw Malformed("{} is not an initializer", static_cast<int>(message.kind()));
  }
}

v1::Runs::Array Encode(Array array) { return static_cast<v1::Runs::Array>(array); }

Array Decode(v1::Runs::Array array) {
  if (v1::Runs::Array_IsValid(array)) return static_cast<Array>(array);
  throw Malformed("{} is not an array", static_cast<int>(array));
}

v1::Part::Stage Encode(Stage stage) { return static_cast<v1::Part::Stage>(stage); }

Stage Decode(v1::Part::Stage stage) {
  if (v1::Part::Stage_IsValid(stage)) return static_cast<Stage>(stage);
  throw Malformed("{} is not a stage", static_cast<int>(stage));
}

v1::Failure Encode(const Error& error) {
  v1::Failure message;
  message.set_code(static_cast<std::uint32_t>(error.code()));
  message.set_message(std::string(std::string_view(error.what()).substr(0, kMaxFailureBytes)));
  return message;
}

Error Decode(const v1::Failure& message) {
  return {DecodeCode(message.code()), Printable(message.message().substr(0, kMaxFailureBytes))};
}

Error FromServer(std::string_view address, const std::exception& problem) {
  return MakeError(ErrorCode::kInternal,
                   "server {} sent a malformed message: {}. Install the same version of gradkv "
                   "everywhere.",
                   address, problem.what());
}

std::string FormatId(std::uint64_t id) { return fmt::format("{:016x}", id); }

ErrorCode DecodeCode(std::uint32_t number) {
  const bool known = number >= 1 && number <= 15 && number != 2 && number != 11;
  return known ? static_cast<ErrorCode>(number) : ErrorCode::kInternal;
}

}  // namespace gradkv::wire
