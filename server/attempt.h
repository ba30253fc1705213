#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/core/log.h"
#include "common/engine/waits.h"
#include "server/coordinator/all_gather.h"
#include "server/shards/key_set.h"

namespace gradkv::server {

// One start of a store's workers, from the first Hello to the last Goodbye or the first failure.
// Whatever goes wrong in it fails it, and nothing else. An elastic one loses only the rank, if the
// fault is that rank's, and ends with its last member. It knows nothing of gRPC. Thread-safe; one
// rank's calls come one at a time.
class Attempt {
 public:
  Attempt(std::uint64_t id, const v1::Hello& first, std::shared_ptr<Budget> budget, bool in_worker);

  std::uint64_t id() const { return id_; }
  const v1::Hello& terms() const { return members_->terms(); }
  const std::shared_ptr<Pool>& pool() const { return keys_.pool(); }
  Loans& loans() { return members_->loans(); }

  enum class Admission : std::uint8_t { kAdmitted, kRunning, kOver };
  Admission Join(const v1::Hello& hello, const std::shared_ptr<Peer>& peer);

  void Handle(int rank, const Peer& from, const v1::WorkerMessage& message, wire::Payload& payload);

  // The rank's stream has ended, or has brought something that is no message.
  void Lose(int rank, const Peer& from);
  void Blame(int rank, const Peer& from, const std::exception& problem);

  void Stop();  // The server is shutting down.

  // Tells the workers what has been waiting for a while, if that has changed.
  void AnnounceStalls();

  bool over() const { return over_; }
  std::optional<Error> failure() const;
  v1::StatusReply::Job Describe() const;

 private:
  void HandleParts(int rank, const v1::Parts& parts, wire::Payload& payload);
  void HandlePost(int rank, const v1::Post& post, wire::Payload& payload);
  void HandleCommit(int rank, const v1::Commit& commit);
  void HandleFill(const v1::Fill& fill, wire::Payload& payload);
  void HandlePushRows(int rank, const v1::Request& request, wire::Payload& payload);
  void HandleRead(int rank, const v1::Request& request);
  void Acknowledge(const std::vector<ServedRows::Done>& pushes);
  std::shared_ptr<ServedKey> FindKey(std::uint32_t id);
  void HandleRequest(int rank, const v1::Request& request, wire::Payload& payload);
  void Deliver(Answers answers);
  void Fail(const Error& cause);
  void Note(spdlog::level::level_enum level, std::string_view event) const;

  // Locks mu_, and throws unless all ranks have joined and nothing has failed.
  [[nodiscard]] std::unique_lock<std::mutex> LockRunning();

  // These need mu_.
  void Welcome();
  void WelcomeAlone(int rank);
  void Drop(int rank, const Peer& from, const char* what, const std::optional<Error>& cause);
  void Goodbye(int rank, bool stays);
  void RefuseIfAbandoned(const std::optional<Wait>& wait) const;
  void RefuseAbandonedGather() const;
  void EndSweep();
  std::vector<Wait> Waits(std::size_t most, Clock::time_point begun_by) const;  // Oldest first.
  void FailLocked(const Error& cause);
  void End();

  const std::uint64_t id_;
  const Clock::time_point started_ = Clock::now();
  const std::shared_ptr<Membership> members_;
  std::atomic<bool> over_ = false;

  mutable std::mutex mu_;  // Not held while gradients are copied or applied.
  KeySet keys_;
  AllGather all_gather_;
  DeadlockDetector deadlock_;
  std::optional<Error> failure_;
  std::string announced_;
  Clock::time_point next_announcement_;
};

}  // namespace gradkv::server
