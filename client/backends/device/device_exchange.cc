#include "client/backends/device/device_exchange.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <utility>

#include "common/core/error.h"
#include "common/core/limits.h"
#include "common/core/tensor.h"
#include "common/core/thread.h"
#include "common/engine/round.h"

namespace gradkv {

DeviceExchange::DeviceExchange(Group& group, CallQueue& queue, std::deque<DeviceKey>& keys,
                               Ring& ring, const Desks& desks, DeviceRows& rows, Errands& errands,
                               std::chrono::duration<double> timeout)
    : group_(group),
      queue_(queue),
      keys_(keys),
      ring_(ring),
      desks_(desks),
      desk_(desks.own(0)),
      rows_(rows),
      errands_(errands),
      pipeline_(ring) {
  if (group.rank() == 0) dispatcher_.emplace(group, desks, keys);
  if (group.size() > 1) {
    watchdog_ = StartThread(
        [this, timeout](const std::stop_token& stop) { WatchForFailure(stop, timeout); });
  }
}

// A collective whose peer is lost spins for ever, and any thread may be stuck behind it in CUDA,
// the driver included. So one thread that never waits for a GPU does nothing but abort it. It
// keeps the timeout too, since the caller may be stuck there and not in a call of the store.
void DeviceExchange::WatchForFailure(const std::stop_token& stop,
                                     std::chrono::duration<double> timeout) {
  std::mutex mu;
  std::condition_variable_any stopped;
  std::unique_lock lock(mu);
  std::int64_t bucket = kNoBucket;
  auto since = std::chrono::steady_clock::now();
  while (!group_.failed()) {
    if (stopped.wait_for(lock, stop, kWaitTick, [&] { return stop.stop_requested(); })) return;
    const auto now = std::chrono::steady_clock::now();
    const std::int64_t awaited = awaited_bucket_;
    if (std::exchange(bucket, awaited) != awaited || awaited == kNoBucket) since = now;
    if (now - since < timeout + kWaitTick) continue;  // A call that waits can name the key too.
    const std::vector<int> laggards = Laggards();
    group_.Fail(MakeError(
        ErrorCode::kDeadlineExceeded,
        "rank {}'s GPUs waited for {} in a collective until its timeout of {:g} s. "
        "See what held that up, or raise timeout.",
        group_.rank(), laggards.empty() ? "a peer" : NameRanks(laggards), timeout.count()));
  }
  ring_.communicator->Abort();
}

Exchange::Outcome DeviceExchange::Progress() {
  const auto publish_bucket = [this] {
    awaited_bucket_ = pipeline_.idle() ? kNoBucket : static_cast<std::int64_t>(pipeline_.ended());
  };
  desk_.last_seen = std::chrono::steady_clock::now();
  bool worked = Announce();
  worked |= AskForPulls();
  const Outcome dispatched = dispatcher_ ? dispatcher_->Run(block_bytes_) : Outcome::kIdle;
  worked |= TakeBatch();
  publish_bucket();
  worked |= pipeline_.Issue();
  desk_.buckets_issued = pipeline_.issued();
  std::vector<Operation*> finished;
  worked |= pipeline_.Reap(finished);
  publish_bucket();
  Finish(finished);
  worked |= errands_.Serve([this] {
    return phase_ != Phase::kEnded && pipeline_.idle() &&
           desk_.batches_taken == desks_.at(0, 0).batches;
  });
  worked |= End();
  worked |= PullFromHost();
  if (worked) return Outcome::kWorked;
  return !pipeline_.idle() || phase_ == Phase::kFinishing ? Outcome::kBusy : dispatched;
}

bool DeviceExchange::Announce() {
  const std::vector<Operation*> opened = queue_.TakeOpened();
  bool completes = false;
  for (Operation* const operation : opened) {
    const Transfer& transfer = operation->transfer;
    unscheduled_[transfer.key] = operation;
    if (!operation->call->pushes()) {
      unasked_.push_back(transfer.key);
      continue;
    }
    const DeviceKey& key = keys_[transfer.key];
    Announcement& own = key.announcement(group_.rank());
    own.optimizer = transfer.optimizer;
    own.carry = transfer.carry;
    own.stage = operation->call->options.stage;
    own.has_gradient = !transfer.gradients.empty();
    own.wants_result = !transfer.outs.empty();
    own.round = operation->round;
    if (++key.announcement(0).arrivals == operation->round * group_.size()) {
      group_.GiveNews(transfer.key);
      completes = true;
    }
    if (dispatcher_) dispatcher_->Watch(*operation);
  }
  if (completes) group_.Ring(0);
  return !opened.empty();
}

bool DeviceExchange::AskForPulls() {
  if (phase_ != Phase::kRunning) unasked_.clear();
  const std::size_t room = desk_.pulls.size() - (desk_.pulls_asked - desk_.pulls_heard);
  const std::size_t count = std::min(room, unasked_.size());
  for (std::size_t i = 0; i < count; ++i, unasked_.pop_front()) {
    desk_.pulls[(desk_.pulls_asked + i) % desk_.pulls.size()] =
        static_cast<std::uint32_t>(unasked_.front());
  }
  if (count == 0) return false;
  desk_.pulls_asked += count;
  group_.Ring(0);
  return true;
}

// Any gather of a key serves a pull that is open here, whoever asked for it: this worker's last
// push came earlier in the schedule, and no later round can close without its next. Rows are not in
// the schedule, so a gather from before their last round serves nobody.
bool DeviceExchange::TakeBatch() {
  const Desk& leader = desks_.at(0, 0);
  if (!pipeline_.all_issued() || desk_.batches_taken == leader.batches) return false;
  std::vector<Job> jobs;
  std::vector<Operation*> skipped;
  for (const Task& task : std::span(leader.tasks).first(leader.num_tasks)) {
    if (task.kind == Task::Kind::kEnd || task.kind == Task::Kind::kSpillAndEnd) {
      phase_ = Phase::kDraining;
      spills_ = task.kind == Task::Kind::kSpillAndEnd;
      continue;
    }
    const bool pull = task.kind == Task::Kind::kPull;
    const bool outdated =
        pull && task.row_round < rows_.post(task.key, group_.rank()).applied_round;
    Operation* operation = nullptr;
    if (const auto open = unscheduled_.find(task.key);
        open != unscheduled_.end() && open->second->call->pushes() != pull && !outdated) {
      operation = unscheduled_.extract(open).mapped();
    }
    if (task.kind == Task::Kind::kDrop) {
      for (DeviceKey::Own& own : keys_[task.key].own) own.shard.DropAverage();
    }
    if (task.kind == Task::Kind::kSkip || task.kind == Task::Kind::kDrop) {
      ++operation->call->issued;
      skipped.push_back(operation);
    } else {
      jobs.push_back({task, &keys_[task.key], operation});
    }
  }
  pipeline_.Add(std::move(jobs), leader.block_bytes);
  ++desk_.batches_taken;
  group_.Ring(0);
  Finish(skipped);
  return true;
}

bool DeviceExchange::Finish(const std::vector<Operation*>& operations) {
  if (group_.failed()) return false;  // The watchdog may have cut their collectives short.
  for (Operation* const operation : operations) {
    static_cast<Placement&>(*operation->attachment).finished = true;
    queue_.Finish(*operation);
  }
  return !operations.empty();
}

void DeviceExchange::BeginLeaving() {
  desk_.leaving = true;
  group_.Ring(0);
}

bool DeviceExchange::End() {
  if (phase_ == Phase::kDraining && pipeline_.idle() && ring_.communicator->Ready()) {
    ring_.communicator->Finish();
    phase_ = Phase::kFinishing;
    return true;
  }
  if (phase_ != Phase::kFinishing || !ring_.communicator->Ready()) return false;
  if (spills_) rows_.Spill();
  phase_ = Phase::kEnded;
  desk_.ended = true;
  group_.RingAll();
  return true;
}

bool DeviceExchange::PullFromHost() {
  if (phase_ != Phase::kEnded) return false;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (!desks_.at(rank, 0).ended) return false;
  }
  std::vector<Operation*> pulls;
  for (const auto& [key, operation] : unscheduled_) {
    if (!operation->call->pushes()) pulls.push_back(operation);
  }
  for (const Operation* const pull : pulls) {
    PullFromHost(*pull);
    unscheduled_.erase(pull->transfer.key);
  }
  return Finish(pulls);
}

void DeviceExchange::PullFromHost(const Operation& pull) {
  const DeviceKey& key = keys_[pull.transfer.key];
  const auto& placement = static_cast<const Placement&>(*pull.attachment);
  const std::size_t width = DTypeSize(key.dtype);
  for (int rank = 0; rank < group_.size(); ++rank) {
    const auto [begin, end] = key.RangeOf(ring_.starts[rank], ring_.starts[rank + 1]);
    if (begin == end) continue;
    const std::size_t bytes = (end - begin) * width;
    const void* const value = key.Spilled(*group_.heap(), rank, Array::kValue, bytes);
    for (void* const out : placement.host_outs)
      std::memcpy(Advance(out, begin * width), value, bytes);
    for (const Placement::Out& out : placement.outs) {
      const Member& member = ring_.members[out.gpu];
      placement.fence->Order(member.gpu.get(), *member.side);
      member.side->Copy(Advance(out.data, begin * width), value, bytes);
      member.side->Synchronize();
    }
  }
}

Stall DeviceExchange::Explain(KeyId key_id, std::uint64_t round) {
  const DeviceKey& key = keys_[key_id];
  Stall stall{.what = DescribeRound(key.name, round), .missing = {}};
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank() && key.announcement(rank).round < round)
      stall.missing.push_back(rank);
  }
  if (stall.missing.empty()) stall.missing = Laggards();
  return stall;
}

// Those that are frozen or behind in the schedule. If none is, it is rank 0's turn.
std::vector<int> DeviceExchange::Laggards() const {
  std::vector<int> ranks;
  const auto add = [&](int rank) {
    if (rank != group_.rank() && !desks_.at(rank, 0).ended) ranks.push_back(rank);
  };
  for (int rank = 0; rank < group_.size(); ++rank) {
    const Desk& desk = desks_.at(rank, 0);
    const bool frozen = std::chrono::steady_clock::now() - desk.last_seen.load() > 5 * kWaitTick;
    if (frozen || desk.batches_taken < desks_.at(0, 0).batches ||
        desk.buckets_issued < desk_.buckets_issued || desk_.ended) {
      add(rank);
    }
  }
  if (ranks.empty()) add(0);
  return ranks;
}

void DeviceExchange::Halt() noexcept {
  if (std::exchange(halted_, true)) return;
  if (ring_.communicator) ring_.communicator->Abort();
  std::vector<Stream*> streams;
  for (const Member& member : ring_.members) {
    for (const auto& stream : member.streams) streams.push_back(stream.get());
  }
  Quiesce(streams);
  pipeline_.Clear();
}

}  // namespace gradkv
