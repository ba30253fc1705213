#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "client/backends/device/dispatcher.h"
#include "client/backends/device/peers.h"
#include "client/runtime/grpc/grpc_coordinator.h"

namespace gradkv {

// The schedule of several hosts, by mail.
class GrpcSchedule final : public Schedule {
 public:
  GrpcSchedule(GrpcCoordinator& coordinator, const Peers::Parts& parts);

  void Receive(const Mail::Letter& letter);
  std::uint64_t batches_taken() const { return taken_; }
  bool spilled() const { return spilled_; }

  void Announce(std::span<Operation* const> operations) override;
  Exchange::Outcome Progress(std::size_t block_bytes, std::uint64_t issued) override;
  std::optional<Batch> Next() const override;
  void Take() override;
  void BeginLeaving() override;
  void End(bool spilled) override;
  bool Ended(int rank) const override;
  std::vector<int> Missing(KeyId key, std::uint64_t round) const override;
  std::vector<int> Laggards() const override;

 private:
  using Clock = std::chrono::steady_clock;

  // A round that some have announced to rank 0.
  struct OpenRound {
    struct Push {
      Optimizer optimizer;
      v1::PeerMessage::Push terms;
    };
    std::map<int, Push> by_rank;
    Clock::time_point since = Clock::now();
  };

  struct Heard {
    Clock::time_point when = Clock::now();
    std::uint64_t buckets_issued = 0;
  };

  // These are rank 0's.
  void OnAnnounce(int rank, const v1::PeerMessage::Announce& announce);
  Exchange::Outcome Dispatch(std::size_t block_bytes);
  void ReportDelays(Clock::time_point now);

  void OnBatch(const v1::PeerMessage::Batch& batch);
  const v1::PeerMessage::Delays& RecentDelays() const;  // Needs mu_.

  GrpcCoordinator& coordinator_;
  const std::deque<DeviceKey>& keys_;
  const DeviceRows& rows_;
  std::deque<std::pair<std::vector<Task>, std::size_t>> batches_;
  std::atomic<std::uint64_t> taken_ = 0;
  bool spilled_ = false;
  Clock::time_point next_heartbeat_;

  Dispatcher dispatcher_;
  std::map<KeyId, OpenRound> rounds_;
  std::map<KeyId, std::uint64_t> row_rounds_;  // The latest that any pull has named.
  std::vector<Heard> heard_;
  std::uint64_t dispatched_ = 0;
  int leavers_ = 0;

  mutable std::mutex mu_;                     // For what the last five methods read.
  std::map<KeyId, const Operation*> pushes_;  // This worker's, until a batch has them.
  std::set<int> ended_;
  v1::PeerMessage::Delays delays_;
  Clock::time_point delays_at_;
};

}  // namespace gradkv
