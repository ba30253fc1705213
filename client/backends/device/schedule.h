// The one order of collectives, which NCCL needs and workers' calls do not have. Workers announce
// what they want, rank 0 lists what can be done, a *batch* at a time, and every worker issues the
// batches, and nothing else, in that order.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "client/runtime/call_queue.h"
#include "client/runtime/exchange.h"
#include "common/engine/round.h"

namespace gradkv {

struct Task {
  enum class Kind : std::uint8_t {
    kRound,
    kPull,  // The value, for whoever is pulling it. All must take part.
    // A worker is leaving, so no later round can close, and the ring ends here. If some stay, all
    // first copy their values to the host, where those can still pull them.
    kEnd,
    kSpillAndEnd,
  };

  std::uint32_t key = 0;
  Kind kind = Kind::kRound;
  bool wanted = false;  // Somebody has an out for the round's result.
  Decision decision = {};
  std::uint64_t row_round = 0;  // For a pull: the last round of rows that every owner has applied.

  bool ends() const { return kind >= Kind::kEnd; }
  bool holds() const { return decision.holds(); }
  bool reduces() const { return holds() || decision.action == Decision::Action::kApplySum; }
  bool runs_pass() const { return !decision.skips(); }
  bool gathers() const { return kind == Kind::kPull || (reduces() ? wanted : runs_pass()); }
};

// One worker's end of whatever carries announcements to rank 0, and batches back. One thread at a
// time, apart from the last five methods.
class Schedule {
 public:
  struct Batch {
    std::span<const Task> tasks;
    std::size_t block_bytes;  // Of the memory that its buckets go through.
  };

  virtual ~Schedule() = default;

  virtual void Announce(std::span<Operation* const> operations) = 0;

  // Never waits. Rank 0's `block_bytes` goes into its next batch. `issued` is this worker's count
  // of buckets, by which the others can tell that it lags.
  virtual Exchange::Outcome Progress(std::size_t block_bytes, std::uint64_t issued) = 0;

  // The first batch that this worker has not taken. It lasts until Take.
  virtual std::optional<Batch> Next() const = 0;
  virtual void Take() = 0;

  virtual void BeginLeaving() = 0;
  virtual void End(bool spilled) = 0;  // This worker has issued its last collective.
  virtual bool Ended(int rank) const = 0;

  // The others that have not announced that round, and those that are frozen or behind in the
  // schedule.
  virtual std::vector<int> Missing(KeyId key, std::uint64_t round) const = 0;
  virtual std::vector<int> Laggards() const = 0;
};

}  // namespace gradkv
