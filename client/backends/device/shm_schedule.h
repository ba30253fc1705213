#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <vector>

#include "client/backends/device/device_key.h"
#include "client/backends/device/dispatcher.h"
#include "client/runtime/shm/wait_list.h"
#include "common/core/limits.h"

namespace gradkv {

// A worker's request to read rows, which needs no place in the order. See ShmReads.
struct RemoteRead {
  std::size_t key = 0;
  Array array = Array::kValue;
  Ref block = 0;  // A RowBlock, whose rows are to be filled in.
  std::size_t block_bytes = 0;
  std::array<std::atomic<bool>, kMaxWorkers> open = {};  // Each rank clears its own.
};

// Only its own worker writes to a slot, apart from the answers in `pulls_heard` and `read`.
struct alignas(64) ScheduleSlot {
  std::atomic<std::uint64_t> batches_taken = 0;
  std::atomic<std::uint64_t> buckets_issued = 0;
  std::atomic<std::chrono::steady_clock::time_point> last_seen;  // Tells a frozen worker apart.
  std::atomic<std::uint64_t> announcing = 0;  // Odd while it is between two keys of one call.
  std::atomic<bool> leaving = false;
  std::atomic<bool> ended = false;

  // A ring buffer of the keys that it wants to pull.
  std::atomic<std::uint64_t> pulls_asked = 0;
  std::atomic<std::uint64_t> pulls_heard = 0;
  std::array<std::uint32_t, 1024> pulls = {};

  RemoteRead read;

  // Rank 0's only. The next batch replaces this one once all have taken it.
  std::atomic<std::uint64_t> batches = 0;
  std::size_t block_bytes = 0;
  std::size_t num_tasks = 0;
  std::array<Task, Dispatcher::kMostTasks> tasks = {};
};

using Slots = ControlBlock<ScheduleSlot>;

// The schedule of one host, in shared memory.
class ShmSchedule final : public Schedule {
 public:
  ShmSchedule(ShmCoordinator& group, const Slots& slots, const std::deque<DeviceKey>& keys)
      : group_(group),
        slots_(slots),
        own_(slots.own(0)),
        keys_(keys),
        wait_list_(group),
        dispatcher_(group.size()) {}

  void Announce(std::span<Operation* const> operations) override;
  Exchange::Outcome Progress(std::size_t block_bytes, std::uint64_t issued) override;
  std::optional<Batch> Next() const override;
  void Take() override;
  void BeginLeaving() override;
  void End(bool spilled) override;
  bool Ended(int rank) const override { return slots_.at(rank, 0).ended; }
  std::vector<int> Missing(KeyId key, std::uint64_t round) const override;
  std::vector<int> Laggards() const override;

 private:
  bool AskForPulls();
  void CollectRounds();
  std::optional<std::uint64_t> CountAnnouncements() const;
  Exchange::Outcome Dispatch(std::size_t block_bytes);

  ShmCoordinator& group_;
  const Slots& slots_;
  ScheduleSlot& own_;
  const std::deque<DeviceKey>& keys_;
  std::deque<KeyId> unasked_;

  // Rank 0's. A round needs its push, so those are the only rounds to watch.
  std::vector<const Operation*> pushes_;
  WaitList<const Operation*> wait_list_;
  Dispatcher dispatcher_;
};

}  // namespace gradkv
