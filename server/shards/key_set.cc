#include "server/shards/key_set.h"

#include <algorithm>
#include <utility>

#include "common/core/bytes.h"
#include "common/core/limits.h"
#include "common/optim/optimizer.h"
#include "proto/contract.h"
#include "proto/convert.h"

namespace gradkv::server {
namespace {

using wire::Malformed;

// No machine holds more, and nothing that is worked out from this many can overflow.
constexpr std::size_t kMaxElements = std::size_t{1} << 46;

void CheckRule(const ServedKey::Layout& layout, const Optimizer& rule) {
  if (IsRowWise(rule) && layout.dealt_width == 0)
    throw Malformed("{} has no rows", Quote(layout.name));
  if (IsTrainable(layout.dtype) || std::holds_alternative<Sum>(rule)) return;
  throw Malformed("{} does not take {}", RuleName(rule), DTypeName(layout.dtype));
}

}  // namespace

KeySet::KeySet(std::shared_ptr<Budget> budget, std::shared_ptr<const Membership> members)
    : budget_(std::move(budget)),
      members_(std::move(members)),
      pool_(std::make_shared<Pool>("host", budget_, std::nullopt)) {}

Error KeySet::NoRoom(std::string_view what, double bytes) const {
  return members_->NoRoomFor(fmt::format(
      "{}: that needs {}, and {} is free under its limit of {}, of which this job holds {}", what,
      FormatBytes(static_cast<std::size_t>(std::min(bytes, 0x1p63))),
      FormatBytes(pool_->FreeBytes()),
      FormatBytes(std::min(budget_->limit(), pool_->limit().value_or(budget_->limit()))),
      FormatBytes(pool_->Usage().total)));
}

void KeySet::Add(const v1::AddKeys& request) {
  std::map<std::uint32_t, std::pair<ServedKey::Layout, Optimizer>> wanted;
  double bytes = 0;
  for (const v1::AddKeys::Key& key : request.keys()) {
    if (key.id() >= kMaxKeys || key.name().size() > kMaxNameBytes) {
      throw Malformed("key {} is past the limit on keys or on names", key.id());
    }
    const ServedKey::Layout layout{key.id(),
                                   key.name(),
                                   wire::Decode(key.dtype()),
                                   std::min<std::size_t>(key.elements(), kMaxElements),
                                   key.table(),
                                   key.holds_average(),
                                   std::min<std::size_t>(key.first_element(), kMaxElements),
                                   key.is_state(),
                                   std::min<std::size_t>(key.dealt_width(), kMaxElements)};
    const Optimizer rule = wire::Decode(key.optimizer());
    CheckRule(layout, rule);
    if (keys_.contains(key.id()) || new_keys_.contains(key.id()) ||
        !wanted.try_emplace(key.id(), layout, rule).second) {
      throw Malformed("key {} exists", key.id());
    }
    bytes += static_cast<double>(ServedKey::BytesNeeded(layout, rule, members_->sources().size()));
  }

  const auto no_room = [&] {
    const std::size_t sources = members_->sources().size();
    return NoRoom(fmt::format("its share of the keys, their state and {} gradient{} of each",
                              sources, sources == 1 ? "" : "s"),
                  bytes);
  };
  if (bytes > static_cast<double>(pool_->FreeBytes())) throw no_room();
  try {
    Keys made;
    for (const auto& [id, key] : wanted) {
      made.emplace(id, std::make_shared<ServedKey>(key.first, key.second, pool_, members_));
    }
    new_keys_.merge(made);
  } catch (const Error&) {  // Another job took the room meanwhile.
    throw no_room();
  }
}

std::map<std::uint32_t, KeySet::NewRule> KeySet::Reserve(const v1::SetRule& request) const {
  const Optimizer rule = wire::Decode(request.optimizer());
  double state_bytes = 0;
  for (const std::uint32_t id : request.keys()) {
    const ServedKey::Layout& layout = Find(id)->layout();
    CheckRule(layout, rule);
    state_bytes += static_cast<double>(Shard::StateBytes(rule, layout.elements) +
                                       Shard::MasterBytes(layout.dtype, rule, layout.elements));
  }
  try {
    std::map<std::uint32_t, NewRule> reserved;
    for (const std::uint32_t id : request.keys()) {
      if (!reserved.contains(id)) reserved.emplace(id, NewRule{rule, Find(id)->Reserve(rule)});
    }
    return reserved;
  } catch (const Error&) {
    throw NoRoom(fmt::format("the state of {}", Describe(rule)), state_bytes);
  }
}

void KeySet::ResetRule(const v1::SetRule& request) {
  for (auto& [id, rule] : Reserve(request)) new_rules_.insert_or_assign(id, std::move(rule));
}

void KeySet::ExtendRule(const v1::SetRule& request) {
  for (auto& [id, rule] : Reserve(request)) Find(id)->Extend(std::move(rule.state));
}

void KeySet::Conclude(bool commit) {
  if (commit) {
    for (const auto& [id, key] : new_keys_) num_chunks_ += key->num_chunks();
    keys_.merge(new_keys_);
    for (auto& [id, rule] : new_rules_) Find(id)->Reset(rule.rule, std::move(rule.state));
  }
  new_keys_.clear();
  new_rules_.clear();
}

void KeySet::Clear() {
  Conclude(/*commit=*/false);
  keys_.clear();
}

const std::shared_ptr<ServedKey>& KeySet::Find(std::uint32_t id) const {
  const auto found = keys_.find(id);
  if (found == keys_.end()) throw Malformed("there is no key {}", id);
  return found->second;
}

}  // namespace gradkv::server
