#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <thread>
#include <unordered_map>
#include <vector>

#include "client/backends/device/dispatcher.h"
#include "client/backends/device/errands.h"
#include "client/backends/device/pipeline.h"

namespace gradkv {

// One worker's side of the schedule: announces its operations, follows rank 0's batches, and takes
// part in every collective, wanted here or not.
class DeviceExchange final : public Exchange {
 public:
  DeviceExchange(Group& group, CallQueue& queue, std::deque<DeviceKey>& keys, Ring& ring,
                 const Desks& desks, DeviceRows& rows, Errands& errands,
                 std::chrono::duration<double> timeout);

  // The size of the block that buckets go through. Rank 0's counts, from its next batch.
  void set_block_bytes(std::size_t bytes) { block_bytes_ = bytes; }

  bool idle() const { return pipeline_.idle(); }

  Outcome Progress() override;
  Stall Explain(KeyId key, std::uint64_t round) override;
  void Halt() noexcept override;

  bool ServesPeers() const override { return ring_.communicator != nullptr; }
  void BeginLeaving() override;
  bool MayLeave() const override { return desk_.ended; }
  Stall ExplainLeaving() const override { return {"close", Laggards()}; }

 private:
  enum class Phase : std::uint8_t { kRunning, kDraining, kFinishing, kEnded };

  bool Announce();
  bool AskForPulls();
  bool TakeBatch();
  bool Finish(const std::vector<Operation*>& operations);

  bool End();
  bool PullFromHost();
  void PullFromHost(const Operation& pull);

  std::vector<int> Laggards() const;
  void WatchForFailure(const std::stop_token& stop, std::chrono::duration<double> timeout);

  Group& group_;
  CallQueue& queue_;
  std::deque<DeviceKey>& keys_;
  Ring& ring_;
  const Desks& desks_;
  Desk& desk_;
  DeviceRows& rows_;
  Errands& errands_;
  std::optional<Dispatcher> dispatcher_;
  Pipeline pipeline_;
  std::size_t block_bytes_ = 0;
  std::unordered_map<KeyId, Operation*> unscheduled_;
  std::deque<KeyId> unasked_;
  Phase phase_ = Phase::kRunning;
  bool spills_ = false;
  bool halted_ = false;

  // For the watchdog: the count of buckets that have ended, while another is waiting or running.
  static constexpr std::int64_t kNoBucket = -1;
  std::atomic<std::int64_t> awaited_bucket_ = kNoBucket;
  std::jthread watchdog_;
};

}  // namespace gradkv
