#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "server/attempt.h"

namespace gradkv::server {

// All of a server's attempts, and what is remembered of those that are over. Thread-safe.
class Jobs {
 public:
  Jobs(std::size_t memory_limit, int max_jobs, bool in_worker = false);

  std::uint64_t instance() const { return instance_; }

  // The worker's attempt, which the first to come makes. Null if a running one has the name.
  // Throws for a worker that is turned away.
  std::shared_ptr<Attempt> Join(const v1::Hello& hello, const std::shared_ptr<Peer>& peer);

  std::shared_ptr<Attempt> Find(std::uint64_t id);  // Null if it is over.

  void Tick();  // Call it several times a second.
  void Stop();  // Fails every attempt, and turns away whoever comes later.

  v1::StatusReply Status();

 private:
  struct Failed {
    v1::StatusReply::FailedJob job;
    Clock::time_point when;
  };

  std::vector<std::shared_ptr<Attempt>> Live();
  void Sweep();  // Needs mu_.

  const std::uint64_t instance_;
  const Clock::time_point started_ = Clock::now();
  const std::shared_ptr<Budget> budget_;
  const std::size_t max_jobs_;
  const bool in_worker_;

  std::mutex mu_;
  bool stopped_ = false;
  std::vector<std::shared_ptr<Attempt>> attempts_;
  std::vector<std::weak_ptr<Pool>> pools_;  // They may outlive their attempts for a moment.
  bool pool_gone_ = false;
  std::deque<Failed> failed_;
  v1::StatusReply totals_;  // Of the attempts that are over.
};

}  // namespace gradkv::server
