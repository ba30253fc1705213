// What the first server does for all ranks together. The owner of each class does the locking.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/roster.h"
#include "server/wait.h"

namespace gradkv::server {

// Hands every rank's message to every rank, once all have come.
class Gathering {
 public:
  explicit Gathering(Roster& roster) : roster_(roster) {}

  void Take(int rank, const v1::Gather& piece, wire::Payload& payload);
  std::optional<Wait> Waiting() const;  // Its waiter has left only if all that came have.
  void Clear();

 private:
  struct Message {
    std::string text;
    bool whole = false;
  };

  void Finish();

  Roster& roster_;
  std::uint64_t number_ = 1;
  std::map<int, Message> messages_;
  int whole_ = 0;
  std::size_t bytes_ = 0;
  std::string call_;
  Clock::time_point since_;
};

// Finds deadlocks, in the waves that store.proto describes under Stuck.
class Waves {
 public:
  explicit Waves(Roster& roster) : roster_(roster) {}

  // Both throw the deadlock, once it is certain.
  void Take(int rank, const v1::Stuck& stuck);
  void Forget(int leaver);

 private:
  void Review();

  Roster& roster_;
  std::uint64_t number_ = 0;
  std::map<int, std::uint64_t> tickets_;
  std::map<int, std::uint64_t> last_tickets_;
  std::map<int, std::string> waits_;
};

}  // namespace gradkv::server
