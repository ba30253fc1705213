#include "client/backends/device/device_exchange.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "client/backends/device/watchdog.h"
#include "common/core/error.h"
#include "common/core/limits.h"
#include "common/core/tensor.h"
#include "common/engine/round.h"

namespace gradkv {

DeviceExchange::DeviceExchange(Session& session, std::deque<DeviceKey>& keys, Ring& ring,
                               Peers& peers, DeviceRows& rows,
                               std::chrono::duration<double> timeout)
    : coordinator_(session.coordinator()),
      group_(session.group()),
      queue_(session.queue()),
      keys_(keys),
      ring_(ring),
      schedule_(peers.schedule()),
      rows_(rows),
      remote_reads_(peers.reads()),
      pipeline_(ring) {
  if (coordinator_.size() > 1) {
    watchdog_ = StartWatchdog(group_, ring, [this, timeout] { KeepTime(timeout); });
  }
}

// On the watchdog's thread, since the caller may be stuck in CUDA and not in a call of the store.
void DeviceExchange::KeepTime(std::chrono::duration<double> timeout) {
  const auto now = std::chrono::steady_clock::now();
  const std::int64_t awaited = awaited_bucket_;
  if (std::exchange(timed_bucket_, awaited) != awaited || awaited == kNoBucket) timed_since_ = now;
  if (now - timed_since_ < timeout + kWaitTick) return;  // A call that waits can name the key too.
  const std::vector<int> laggards = schedule_.Laggards();
  coordinator_.Fail(MakeError(
      ErrorCode::kDeadlineExceeded,
      "rank {}'s GPUs waited for {} in a collective until its timeout of {:g} s. "
      "See what held that up, or raise timeout.",
      coordinator_.rank(), laggards.empty() ? "a peer" : NameRanks(laggards), timeout.count()));
}

Exchange::Outcome DeviceExchange::Progress() {
  const auto publish_bucket = [this] {
    awaited_bucket_ = pipeline_.idle() ? kNoBucket : static_cast<std::int64_t>(pipeline_.ended());
  };
  const std::vector<Operation*> opened = queue_.TakeOpened();
  for (Operation* const operation : opened) {
    unscheduled_[operation->transfer.key] = operation;
    Call& call = *operation->call;
    if (static_cast<const Placement&>(*operation->attachment).stream_ordered && !call.ends) {
      call.ends.emplace().entries.resize(call.keys.size());
    }
  }
  schedule_.Announce(opened);
  const Outcome scheduled = schedule_.Progress(block_bytes_, pipeline_.issued());
  bool worked = !opened.empty() || scheduled == Outcome::kWorked;
  worked |= TakeBatch();
  publish_bucket();
  std::vector<Operation*> issued;
  worked |= pipeline_.Issue(issued);
  for (const Operation* const operation : issued) {
    if (operation->call->ends) queue_.LetPass(*operation);
    ++operation->call->issued;
  }
  std::vector<Operation*> finished;
  worked |= pipeline_.Reap(finished);
  publish_bucket();
  Finish(finished);
  worked |= remote_reads_.Serve(
      [this] { return phase_ != Phase::kEnded && pipeline_.idle() && !schedule_.Next(); });
  worked |= End();
  const Outcome pulled = PullFromHost();
  if (worked || pulled == Outcome::kWorked) return Outcome::kWorked;
  if (pipeline_.awaited() || pulled == Outcome::kBusy || phase_ == Phase::kFinishing)
    return Outcome::kBusy;
  return pipeline_.idle() || scheduled == Outcome::kBusy ? scheduled : Outcome::kRunning;
}

// Any gather of a key serves a pull that is open here, whoever asked for it: this worker's last
// push came earlier in the schedule, and no later round can close without its next. Rows are not in
// the schedule, so a gather from before their last round serves nobody.
bool DeviceExchange::TakeBatch() {
  const std::optional<Schedule::Batch> batch = schedule_.Next();
  if (!batch || !pipeline_.all_issued()) return false;
  std::vector<Job> jobs;
  std::vector<Operation*> skipped;
  for (const Task& task : batch->tasks) {
    if (task.ends()) {
      phase_ = Phase::kDraining;
      spills_ = task.kind == Task::Kind::kSpillAndEnd;
      continue;
    }
    const bool pull = task.kind == Task::Kind::kPull;
    const bool outdated =
        pull && task.row_round < rows_.descriptor(task.key, group_.rank()).applied_round;
    Operation* operation = nullptr;
    if (const auto open = unscheduled_.find(task.key);
        open != unscheduled_.end() && open->second->call->pushes() != pull && !outdated) {
      operation = unscheduled_.extract(open).mapped();
    }
    if (!pull && !task.runs_pass()) {
      for (DeviceKey::Own& own : keys_[task.key].own)
        own.shard.BeginRound({}, task.decision, {}, 0);
      ++operation->call->issued;
      skipped.push_back(operation);
    } else {
      jobs.push_back({task, &keys_[task.key], operation});
    }
  }
  pipeline_.Add(std::move(jobs), batch->block_bytes);
  schedule_.Take();
  Finish(skipped);
  return true;
}

void DeviceExchange::Finish(const std::vector<Operation*>& operations) {
  if (group_.failed()) return;  // The watchdog may have cut their collectives short.
  for (Operation* const operation : operations) {
    static_cast<Placement&>(*operation->attachment).finished = true;
    queue_.Finish(*operation);
  }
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
  schedule_.End(spills_);
  return true;
}

Exchange::Outcome DeviceExchange::PullFromHost() {
  if (phase_ != Phase::kEnded) return Outcome::kIdle;
  for (int rank = 0; rank < coordinator_.size(); ++rank) {
    if (!schedule_.Ended(rank)) return Outcome::kIdle;
  }
  std::vector<Operation*> pulled;
  Outcome outcome = Outcome::kIdle;
  for (const auto& [key, operation] : unscheduled_) {
    if (operation->call->pushes()) continue;
    outcome = Outcome::kBusy;
    const std::optional<std::vector<const std::byte*>> parts = remote_reads_.SpilledValue(key);
    if (!parts) continue;
    PullFromHost(*operation, *parts);
    pulled.push_back(operation);
  }
  for (const Operation* const pull : pulled) unscheduled_.erase(pull->transfer.key);
  Finish(pulled);
  return pulled.empty() ? outcome : Outcome::kWorked;
}

void DeviceExchange::PullFromHost(const Operation& pull, std::span<const std::byte* const> parts) {
  const DeviceKey& key = keys_[pull.transfer.key];
  const auto& placement = static_cast<const Placement&>(*pull.attachment);
  const std::size_t width = DTypeSize(key.dtype);
  for (int rank = 0; rank < coordinator_.size(); ++rank) {
    const auto [begin, end] = key.RangeOf(ring_, rank);
    if (begin == end) continue;
    const std::size_t bytes = (end - begin) * width;
    const void* const value = parts[rank];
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

Stall DeviceExchange::Explain(KeyId key, std::uint64_t round) {
  Stall stall{DescribeRound(keys_[key].name, round), schedule_.Missing(key, round)};
  if (stall.missing.empty()) stall.missing = schedule_.Laggards();
  return stall;
}

void DeviceExchange::Halt() noexcept {
  if (std::exchange(halted_, true)) return;
  ring_.Abort();
  std::vector<Stream*> streams;
  for (const Member& member : ring_.members) {
    for (const auto& stream : member.streams) streams.push_back(stream.get());
  }
  Quiesce(streams);
  pipeline_.Clear();
}

}  // namespace gradkv
