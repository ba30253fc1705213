#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

#include "server/shards/budget.h"
#include "server/shards/served_key.h"

namespace gradkv::server {

// An attempt's keys on this server. A change first reserves its memory, and holds only once
// concluded, so that rank 0 can undo it on all servers if one has no room. Its owner locks.
class KeySet {
 public:
  using Keys = std::map<std::uint32_t, std::shared_ptr<ServedKey>>;

  KeySet(std::shared_ptr<Budget> budget, std::shared_ptr<const Membership> members);

  // These three throw kResourceExhausted, and change nothing, if there is no room.
  void Add(const v1::AddKeys& request);
  void ResetRule(const v1::SetRule& request);
  void ExtendRule(const v1::SetRule& request);

  void Conclude(bool commit);
  void Clear();

  const std::shared_ptr<ServedKey>& Find(std::uint32_t id) const;
  std::size_t num_chunks() const { return num_chunks_; }  // Needs no lock.
  const Keys& all() const { return keys_; }
  const std::shared_ptr<Pool>& pool() const { return pool_; }

 private:
  struct NewRule {
    Optimizer rule;
    ServedKey::State state;
  };

  std::map<std::uint32_t, NewRule> Reserve(const v1::SetRule& request) const;
  Error NoRoom(std::string_view what, double bytes) const;

  const std::shared_ptr<Budget> budget_;
  const std::shared_ptr<const Membership> members_;
  const std::shared_ptr<Pool> pool_;
  Keys keys_;
  std::atomic<std::size_t> num_chunks_ = 0;
  Keys new_keys_;
  std::map<std::uint32_t, NewRule> new_rules_;
};

}  // namespace gradkv::server
