#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/runtime/session.h"

namespace gradkv {

// Calls that every worker makes together. One thread at a time; `call` names the wait.
class Collectives {
 public:
  // Among the whole job, or among those of another coordinator, such as the host's.
  explicit Collectives(Session& session) : Collectives(session, session.coordinator()) {}
  Collectives(Session& session, Coordinator& among) : session_(session), coordinator_(among) {}

  std::vector<std::string> AllGather(std::string_view call, std::string_view message);
  void Barrier(std::string_view call) { AllGather(call, {}); }

  // Runs `attempt` on every worker. If it throws on any, all throw the lowest rank's error.
  // Otherwise all get what each returned.
  std::vector<std::string> Agree(std::string_view call,
                                 const std::function<std::string()>& attempt);

  // Sends blocks of these sizes from the leader to all, part by part. It calls `read` to fill the
  // window with a part, and every worker then calls `write` to take it. If it is lost, the next
  // begins again.
  struct Part {
    std::size_t block;
    std::size_t offset;
    std::size_t size;
  };
  void Broadcast(std::string_view call, std::span<const std::size_t> sizes,
                 const std::function<void(const Part&, void* window)>& read,
                 const std::function<void(const Part&, const void* window)>& write);

 private:
  // Afterwards the peers have every worker's message under the number that this returns.
  std::uint64_t Gather(std::string_view call, std::string_view message);

  Session& session_;
  Coordinator& coordinator_;
  std::uint64_t gathers_ = 0;
};

}  // namespace gradkv
