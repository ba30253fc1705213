#include "proto/convert.h"

#include <utility>
#include <vector>

#include "common/core/text.h"
#include "common/optim/optimizer.h"
#include "proto/contract.h"
#include "proto/payload.h"

namespace gradkv::wire {
namespace {

static_assert(static_cast<int>(DType::kFloat32) + 1 == v1::DTYPE_FLOAT32 &&
              static_cast<int>(DType::kUInt64) + 1 == v1::DTYPE_UINT64);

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
      field = static_cast<Field>(setting.value());
      known = true;
    };
    std::visit([&set](auto& rule) { ForEachField(rule, set); }, optimizer);
    if (!known) {
      throw Malformed("{} has no setting {}", message.rule(), Quote(setting.name().substr(0, 64)));
    }
  }
  Validate(optimizer);
  return optimizer;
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
  const bool known = number >= 1 && number <= 14 && number != 2 && number != 11;
  return known ? static_cast<ErrorCode>(number) : ErrorCode::kInternal;
}

}  // namespace gradkv::wire
