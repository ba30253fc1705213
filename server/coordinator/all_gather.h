#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "server/coordinator/membership.h"
#include "server/coordinator/wait.h"

namespace gradkv::server {

// Hands every rank's message to every rank, once all have come. Its owner does the locking.
class AllGather {
 public:
  explicit AllGather(Membership& members) : members_(members) {}

  void Take(int rank, const v1::Gather& piece, wire::Payload& payload);
  std::optional<Wait> Waiting() const;  // Its waiter has left only if all that came have.
  void Clear();

  void Forget(int rank);  // It has been dropped from an elastic attempt.

 private:
  struct Message {
    std::string text;
    bool whole = false;
    bool admits = false;
  };

  void FinishIfWhole();
  void Finish(v1::Gathered gathered);

  Membership& members_;
  std::uint64_t number_ = 1;
  std::map<int, Message> messages_;
  std::set<int> joiners_;  // They wait for a gather that admits.
  int whole_ = 0;
  std::size_t bytes_ = 0;
  std::string call_;
  Clock::time_point since_;
};

}  // namespace gradkv::server
