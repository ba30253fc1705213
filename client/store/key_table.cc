#include "client/store/key_table.h"

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

#include "client/store/checks.h"
#include "client/store/windows.h"
#include "common/core/error.h"
#include "common/core/limits.h"
#include "common/core/tensor.h"
#include "common/engine/initializer.h"
#include "common/engine/rows.h"
#include "common/optim/optimizer.h"

namespace gradkv {
namespace {

using Role = Argument::Role;

bool IsSum(const Optimizer& optimizer) { return std::holds_alternative<Sum>(optimizer); }

// Null for no rule, and for Sum.
template <typename MaybeRule>
auto* ScaleOf(MaybeRule& optimizer) {
  std::conditional_t<std::is_const_v<MaybeRule>, const double, double>* scale = nullptr;
  const auto find = [&](auto& rule) {
    if constexpr (requires { rule.rescale_grad; }) scale = &rule.rescale_grad;
  };
  if (optimizer) std::visit(find, *optimizer);
  return scale;
}

std::string_view CallName(Request::Kind kind) {
  if (kind == Request::Kind::kPush) return "push";
  return kind == Request::Kind::kPull ? "pull" : "pushpull";
}

Error Repeated(std::string_view call, std::string_view key) {
  return MakeError(ErrorCode::kInvalidArgument,
                   "{} names {} twice. Name each key once, with a list for several devices.", call,
                   Quote(key));
}

}  // namespace

void KeyTable::CheckRoom(std::size_t new_keys) const {
  if (keys_.size() + new_keys <= kMaxKeys) return;
  throw MakeError(
      ErrorCode::kResourceExhausted,
      "the store would have {} keys, and the limit is {}. Join small tensors into one key.",
      keys_.size() + new_keys, kMaxKeys);
}

void KeyTable::CheckUnused(const std::string& name) const {
  CheckNameLength("key", name);
  if (!ids_.contains(name)) return;
  throw MakeError(ErrorCode::kAlreadyExists,
                  "init of {}: that key exists. Init each key once, or choose another name.",
                  Quote(name));
}

NewKey KeyTable::PlanKey(const std::string& name, const TensorView& value) const {
  if (!IsSummable(value.dtype)) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "init of {}: {} cannot be summed. Use a real or integer dtype, or broadcast.",
                    Quote(name), DTypeName(value.dtype));
  }
  return {name, value, IsTrainable(value.dtype) ? for_all_.value_or(Sum{}) : Sum{}, {}};
}

std::vector<NewKey> KeyTable::PlanInit(std::span<const Entry> entries,
                                       const InitOptions& options) const {
  CheckRoom(entries.size());
  std::vector<NewKey> made;
  std::unordered_set<std::string_view> seen;
  for (const Entry& entry : entries) {
    const std::string& name = entry.key.name();
    CheckUnused(name);
    if (!seen.insert(name).second) throw Repeated("init", name);
    CheckAlike({"init", name, Role::kValue}, entry.value);
    made.push_back(PlanKey(name, entry.value.front()));
    for (const TensorView& each : entry.value) made.back().devices.push_back(each.device);
    made.back().holds_average = options.holds_average && IsTrainable(entry.value.front().dtype);
    made.back().keeps_value = options.keeps_value;
    made.back().is_state = options.is_state;
  }
  return made;
}

NewKey KeyTable::PlanBuild(const Key& key, const Shape& shape, DType dtype,
                           const Initializer& initializer) const {
  CheckRoom(1);
  CheckUnused(key.name());
  CheckShape(dtype, shape);
  NewKey made = PlanKey(key.name(), {.dtype = dtype, .shape = shape});
  if (made.value.size() > kMaxBuiltElements) {
    throw MakeError(ErrorCode::kResourceExhausted,
                    "init of {}: {} has over {} elements, which is the limit. Split the key.",
                    Quote(key.name()), Describe(dtype, shape), kMaxBuiltElements);
  }
  Validate(initializer, dtype);
  made.initializer = initializer;
  made.table = true;
  return made;
}

void KeyTable::Commit(std::span<const NewKey> keys) {
  for (const NewKey& key : keys) {
    const bool inherits = IsTrainable(key.value.dtype);
    ids_.emplace(key.name, keys_.size());
    keys_.push_back(
        {key.name, key.value.dtype, key.value.shape, inherits ? for_all_ : std::nullopt});
    keys_.back().table = key.table;
    keys_.back().holds_average = key.holds_average;
    keys_.back().keeps_value = key.keeps_value;
    keys_.back().dealt_rows = key.dealt_rows();
    any_optimizer_ |= !IsSum(key.optimizer);
  }
}

std::vector<KeyId> KeyTable::Cover(const Optimizer& optimizer,
                                   const OptimizerOptions& options) const {
  std::vector<KeyId> covered;
  if (!options.keys) {
    for (KeyId id = 0; id < keys_.size(); ++id) {
      const Info& info = keys_[id];
      const bool kept_as_sum = info.by_name && info.optimizer && IsSum(*info.optimizer);
      if (IsTrainable(info.dtype) && !kept_as_sum) covered.push_back(id);
    }
    return covered;
  }
  for (const Key& key : *options.keys) {
    covered.push_back(Find("set_optimizer", key));
    if (const DType dtype = keys_[covered.back()].dtype; !IsTrainable(dtype) && !IsSum(optimizer)) {
      throw MakeError(ErrorCode::kInvalidArgument,
                      "set_optimizer of {}: the key holds {}, and {} takes float32, float16 or "
                      "bfloat16. Give it Sum, or init it in one of those.",
                      Quote(key.name()), DTypeName(dtype), RuleName(optimizer));
    }
  }
  RefuseRepeats("set_optimizer", covered);
  std::ranges::sort(covered);  // Ranks may name them in any order.
  return covered;
}

KeyTable::RulePlan KeyTable::PlanRule(const Optimizer& optimizer,
                                      const OptimizerOptions& options) const {
  options.scheduled ? ValidateScheduled(optimizer) : Validate(optimizer);
  RulePlan plan{optimizer, options.keys.has_value(), Cover(optimizer, options), {}, {}, {}};
  for (const KeyId id : plan.covered) {
    const Info& info = keys_[id];
    if (!options.reset && info.optimizer) {
      if (SameRule(*info.optimizer, optimizer)) {
        if (KeepsMoreState(optimizer, *info.optimizer)) plan.grown.push_back(id);
        continue;
      }
      const bool opts_out = plan.by_name && IsSum(optimizer) && !info.by_name && info.pushes == 0;
      if (!IsSum(*info.optimizer) && !opts_out) {
        throw MakeError(ErrorCode::kFailedPrecondition,
                        "set_optimizer of {}: changing from {} to {} drops the optimizer's state. "
                        "Pass reset to allow that.",
                        Quote(info.name), Describe(*info.optimizer), Describe(optimizer));
      }
    }
    plan.chosen.push_back(id);
  }

  const bool new_for_all =
      !plan.by_name && (options.reset || !for_all_ || !SameRule(*for_all_, optimizer));
  if (plan.chosen.empty() && !new_for_all) return plan;
  plan.terms.push_back(Describe(optimizer) + (plan.by_name ? " for named keys" : " for all keys"));
  for (const KeyId id : plan.chosen) plan.terms.push_back(PushCount(id));
  return plan;
}

void KeyTable::Commit(const RulePlan& plan) {
  for (const KeyId id : plan.covered) {
    keys_[id].optimizer = plan.optimizer;
    keys_[id].by_name = plan.by_name;
  }
  if (!plan.by_name) for_all_ = plan.optimizer;
  if (plan.chosen.empty()) return;
  any_optimizer_ = !IsSum(plan.optimizer) || (any_optimizer_ && AnyOptimizer());
}

bool KeyTable::AnyOptimizer() const {
  return std::ranges::any_of(
      keys_, [](const Info& info) { return !IsSum(info.optimizer.value_or(Sum{})); });
}

Manifest KeyTable::Outline(std::span<const KeyId> keys) const {
  Manifest manifest;
  manifest.default_optimizer = for_all_;
  for (const KeyId id : keys) {
    const Info& info = keys_[id];
    manifest.keys.push_back(
        {info.name, info.dtype, info.shape, info.table, info.optimizer, info.by_name});
    manifest.keys.back().dealt_rows = info.dealt_rows;
  }
  return manifest;
}

void KeyTable::KeepRescaling(Manifest& saved) const {
  double* const saved_default = ScaleOf(saved.default_optimizer);
  const double* const running_default = ScaleOf(for_all_);
  for (SavedKey& key : saved.keys) {
    const auto found = ids_.find(key.name);
    double* const scale = ScaleOf(key.optimizer);
    const double* const running =
        found == ids_.end() ? running_default : ScaleOf(keys_[found->second].optimizer);
    if (scale == nullptr || running == nullptr) continue;
    // The rule for all keys says nothing of a key that had a scale of its own.
    const bool had_own = key.by_name && (saved_default == nullptr || *scale != *saved_default);
    if (!had_own || (found != ids_.end() && keys_[found->second].by_name)) *scale = *running;
  }
  if (saved_default != nullptr && running_default != nullptr) *saved_default = *running_default;
}

void KeyTable::KeepStateDTypes(Manifest& saved) const {
  const auto keep = [](std::optional<Optimizer>& rule, const std::optional<Optimizer>& running) {
    if (rule && running && rule->index() == running->index()) {
      SetStateDType(*rule, StateDTypeOf(*running));
      ValidateScheduled(*rule);
    }
  };
  for (SavedKey& key : saved.keys) {
    const auto found = ids_.find(key.name);
    keep(key.optimizer, found == ids_.end() ? for_all_ : keys_[found->second].optimizer);
  }
  keep(saved.default_optimizer, for_all_);
}

// A key that was saved with no rule keeps the store's, or its next push would overwrite it.
KeyTable::LoadPlan KeyTable::PlanLoad(Manifest& saved, bool grows_tables) const {
  LoadPlan plan;
  std::map<std::string, std::size_t> reset_of_rule;
  for (SavedKey& key : saved.keys) {
    const auto found = ids_.find(key.name);
    plan.keep_values.push_back(found == ids_.end() || keys_[found->second].keeps_value);
    if (found == ids_.end()) {
      plan.ids.push_back(keys_.size() + plan.made.size());
      NewKey& made = plan.made.emplace_back(PlanKey(key.name, key.Layout(0)));
      made.optimizer = key.optimizer.value_or(made.optimizer);
      made.initializer = Constant{};
      made.table = key.table;
      if (!IsRowWise(made.optimizer) || key.shape.size() != 2) continue;
      made.dealt_width = key.shape.back();
      key.dealt_rows = key.shape.front();
      continue;
    }
    const Info& info = keys_[plan.ids.emplace_back(found->second)];
    key.dealt_rows = info.dealt_rows;
    Shape grown = key.shape;
    if (grows_tables && info.table && !grown.empty() && !info.shape.empty()) {
      grown.front() = std::max(grown.front(), info.shape.front());
    }
    if (info.dtype != key.dtype || info.shape != grown) {
      throw MakeError(ErrorCode::kFailedPrecondition,
                      "load of {}: the checkpoint has {} but the key holds {}. Init it as it was "
                      "saved, or leave it for load to make.",
                      Quote(key.name), Describe(key.dtype, key.shape),
                      Describe(info.dtype, info.shape));
    }
    const Optimizer rule = key.optimizer.value_or(info.optimizer.value_or(Sum{}));
    const auto [reset, added] = reset_of_rule.emplace(Describe(rule), plan.resets.size());
    if (added) plan.resets.emplace_back(rule, std::vector<KeyId>());
    plan.resets[reset->second].second.push_back(found->second);
  }
  CheckRoom(plan.made.size());
  return plan;
}

void KeyTable::Commit(const LoadPlan& plan, const Manifest& saved) {
  Commit(plan.made);
  for (std::size_t i = 0; i < saved.keys.size(); ++i) {
    const SavedKey& key = saved.keys[i];
    if (!key.optimizer) continue;
    Info& info = keys_[plan.ids[i]];
    info.optimizer = key.optimizer;
    info.by_name = key.by_name;
    if (key.steps > 0) ++info.pushes;  // So that its state is not dropped unasked.
  }
  if (saved.default_optimizer) for_all_ = saved.default_optimizer;
  any_optimizer_ = AnyOptimizer();
}

std::string KeyTable::PushCount(KeyId key) const {
  return fmt::format("{} at push {}", Quote(keys_[key].name), keys_[key].pushes);
}

std::vector<std::string> KeyTable::PushCounts() const {
  std::vector<std::string> counts;
  counts.reserve(keys_.size());
  for (KeyId id = 0; id < keys_.size(); ++id) counts.push_back(PushCount(id));
  return counts;
}

Request KeyTable::PlanRequest(Request::Kind kind, std::vector<Entry> entries,
                              CallOptions options) const {
  const std::string_view call = CallName(kind);
  const bool pushes = kind != Request::Kind::kPull;
  if (options.training_step && (!pushes || kind == Request::Kind::kPush)) {
    throw MakeError(ErrorCode::kInvalidArgument, "{} takes no training_step. Use pushpull.", call);
  }
  const bool staged = options.stage != Stage::kWhole;
  if (staged && !options.training_step) {
    throw Error(ErrorCode::kInvalidArgument, "only a training step has stages. Set training_step.");
  }
  const bool reduces = options.stage == Stage::kReduce;
  const auto has_out = [](const Entry& entry) { return !entry.out.empty(); };
  const bool only_pushes =
      options.training_step && !staged && std::ranges::none_of(entries, has_out);
  const bool pulls = kind != Request::Kind::kPush && !only_pushes;

  std::vector<KeyId> ids;
  ids.reserve(entries.size());
  for (Entry& entry : entries) {
    // Keys mostly come in the order of their init, and a right guess saves the table's misses.
    const KeyId next = ids.empty() ? 0 : ids.back() + 1;
    const bool guessed = next < keys_.size() && keys_[next].name == entry.key.name();
    const Info& info = keys_[ids.emplace_back(guessed ? next : Find(call, entry.key))];
    const auto check = [&](Role role, const Tensors& tensors) {
      CheckTensors({call, info.name, role}, tensors, info.dtype, info.shape, "the key holds");
    };
    if (info.dealt_rows > 0) {
      throw MakeError(ErrorCode::kFailedPrecondition,
                      "{} of {}: that table takes only rows. Use pull_rows and push_rows.", call,
                      Quote(info.name));
    }
    if (!options.training_step || only_pushes) RequireValue(call, ids.back());
    if (staged && !IsTrainable(info.dtype)) {
      throw MakeError(ErrorCode::kInvalidArgument,
                      "step of {}: a key of {} has no stages. Use float32, float16 or bfloat16.",
                      Quote(info.name), DTypeName(info.dtype));
    }
    if (reduces && !info.holds_average) {
      throw MakeError(ErrorCode::kFailedPrecondition,
                      "reduce of {}: its owners have no room for an average. Init it with "
                      "holds_average.",
                      Quote(info.name));
    }
    if (!pushes || options.stage == Stage::kApplyHeld) entry.value.clear();
    if (!pulls) entry.out.clear();
    if (pushes && (!options.training_step || !entry.value.empty())) {
      check(Role::kGradient, entry.value);
    }
    if (pulls && !(reduces && entry.out.empty())) check(Role::kOut, entry.out);
  }
  RefuseRepeats(call, ids);
  if (pulls) CheckOverlap(call, entries);

  Request request{kind, {}, options};
  // To a backend it means that outs hold weights.
  request.options.training_step &= !reduces && !only_pushes;
  request.options.stream_ordered |= reduces;
  request.transfers.reserve(entries.size());
  for (std::size_t i = 0; i < entries.size(); ++i) {
    request.transfers.push_back({ids[i], std::move(entries[i].value), std::move(entries[i].out),
                                 pushes && !reduces ? RuleOfPush(call, keys_[ids[i]]) : Sum{},
                                 entries[i].carry});
  }
  return request;
}

RowRequest KeyTable::PlanRows(bool pushes, const Key& key, Tensors ids, Tensors rows) const {
  const std::string_view call = pushes ? "push_rows" : "pull_rows";
  const KeyId id = Find(call, key);
  const Info& info = keys_[id];
  RequireValue(call, id);
  CheckRows({call, info.name, pushes ? Role::kRows : Role::kOut}, ids, rows, info.dtype,
            info.shape);
  return {.key = id,
          .label = fmt::format("{} of {}", call, Quote(info.name)),
          .width = TensorView{.shape = Shape(info.shape.begin() + 1, info.shape.end())}.size(),
          .num_rows = info.shape.front(),
          .ids = std::move(ids),
          .rows = std::move(rows),
          .optimizer = pushes ? RuleOfPush(call, info) : Sum{},
          .dealt = {info.dealt_rows, static_cast<std::size_t>(info.shape.back())}};
}

RowRequest KeyTable::PlanArray(bool overwrites, const Key& key, Array array,
                               const Tensors& tensors) const {
  const std::string_view call = overwrites ? "write" : "read";
  const KeyId id = Find(call, key);
  const Info& info = keys_[id];
  if (array == Array::kValue) RequireValue(call, id);
  if (array != Array::kValue && !IsTrainable(info.dtype)) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} of {}: a key of {} has no state. Ask for its value.", call,
                    Quote(info.name), DTypeName(info.dtype));
  }
  if (overwrites && array == Array::kAverage) {
    throw MakeError(ErrorCode::kInvalidArgument, "write of {}: only a reduce sets the average.",
                    Quote(info.name));
  }
  const RowRequest::Dealt dealt = DealtArray(info.dealt_rows, info.shape, array, info.optimizer);
  const Shape shape = dealt.by_row ? Shape{dealt.rows, 1} : info.shape;
  if (!tensors.empty()) {
    CheckTensors({call, info.name, overwrites ? Role::kValue : Role::kOut}, tensors,
                 DTypeOf(array, info.dtype), shape, "that array is");
  }
  return {.key = id,
          .label = fmt::format("{} of {}", call, Quote(info.name)),
          .array = array,
          .width = TensorView{.shape = shape}.size(),
          .num_rows = 1,
          .ids = {},
          .rows = tensors,
          .optimizer = overwrites ? Sum{} : info.optimizer.value_or(Sum{}),
          .overwrites = overwrites,
          .dealt = dealt};
}

Optimizer KeyTable::RuleOfPush(std::string_view call, const Info& info) const {
  if (info.optimizer || !any_optimizer_) return info.optimizer.value_or(Sum{});
  throw MakeError(ErrorCode::kFailedPrecondition,
                  "{} of {}: other keys have an optimizer and this one has none, so the sum would "
                  "overwrite it. Call set_optimizer for it, with Sum if that is what you want.",
                  call, Quote(info.name));
}

void KeyTable::RequireValue(std::string_view call, KeyId key) const {
  if (keys_[key].keeps_value) return;
  throw MakeError(ErrorCode::kFailedPrecondition,
                  "{} of {}: the store keeps no value for it, since the model's parameter is that "
                  "value. Use the parameter.",
                  call, Quote(keys_[key].name));
}

void KeyTable::CountPushes(std::span<const KeyId> keys) {
  for (const KeyId id : keys) ++keys_[id].pushes;
}

TensorView KeyTable::Layout(std::string_view call, const Key& key) const {
  const Info& info = keys_[Find(call, key)];
  return {.dtype = info.dtype, .shape = info.shape};
}

std::vector<Key> KeyTable::Keys() const {
  std::vector<Key> keys;
  keys.reserve(keys_.size());
  for (const Info& info : keys_) keys.emplace_back(info.name);
  return keys;
}

KeyId KeyTable::Find(std::string_view call, const Key& key) const {
  if (const auto found = ids_.find(key.name()); found != ids_.end()) return found->second;
  throw MakeError(ErrorCode::kNotFound, "{} of {}: there is no such key. Call init for it first.",
                  call, Quote(key.name().substr(0, kMaxNameBytes)));
}

void KeyTable::RefuseRepeats(std::string_view call, std::vector<KeyId> keys) const {
  if (!std::ranges::is_sorted(keys)) std::ranges::sort(keys);
  if (const auto twice = std::ranges::adjacent_find(keys); twice != keys.end()) {
    throw Repeated(call, keys_[*twice].name);
  }
}

}  // namespace gradkv
