#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <thread>
#include <unordered_map>
#include <vector>

#include "client/backends/device/peers.h"
#include "client/backends/device/pipeline.h"

namespace gradkv {

// Announces this worker's operations, follows the schedule, and takes part in every collective,
// wanted here or not.
class DeviceExchange final : public Exchange {
 public:
  DeviceExchange(Session& session, std::deque<DeviceKey>& keys, Ring& ring, Peers& peers,
                 DeviceRows& rows, std::chrono::duration<double> timeout);

  // The size of the block that buckets go through. Rank 0's counts, from its next batch.
  void set_block_bytes(std::size_t bytes) { block_bytes_ = bytes; }

  bool idle() const { return pipeline_.idle(); }

  Outcome Progress() override;
  Stall Explain(KeyId key, std::uint64_t round) override;
  void Halt() noexcept override;

  bool ServesPeers() const override { return ring_.communicator != nullptr; }
  void BeginLeaving() override { schedule_.BeginLeaving(); }
  bool MayLeave() const override { return schedule_.Ended(coordinator_.rank()); }
  Stall ExplainLeaving() const override { return {"close", schedule_.Laggards()}; }

 private:
  enum class Phase : std::uint8_t { kRunning, kDraining, kFinishing, kEnded };

  bool TakeBatch();
  void Finish(const std::vector<Operation*>& operations);

  bool End();
  Outcome PullFromHost();
  void PullFromHost(const Operation& pull, std::span<const std::byte* const> parts);

  void KeepTime(std::chrono::duration<double> timeout);

  Coordinator& coordinator_;
  ShmCoordinator& group_;
  CallQueue& queue_;
  std::deque<DeviceKey>& keys_;
  Ring& ring_;
  Schedule& schedule_;
  DeviceRows& rows_;
  RemoteReads& remote_reads_;
  Pipeline pipeline_;
  std::size_t block_bytes_ = 0;
  std::unordered_map<KeyId, Operation*> unscheduled_;
  Phase phase_ = Phase::kRunning;
  bool spills_ = false;
  bool halted_ = false;

  // For the watchdog: the count of buckets that have ended, while another is waiting or running.
  static constexpr std::int64_t kNoBucket = -1;
  std::atomic<std::int64_t> awaited_bucket_ = kNoBucket;
  std::int64_t timed_bucket_ = kNoBucket;
  std::chrono::steady_clock::time_point timed_since_;
  std::jthread watchdog_;
};

}  // namespace gradkv
