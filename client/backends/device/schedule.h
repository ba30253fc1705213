// The one order of collectives, which NCCL needs and workers' calls do not have. Workers announce
// what they want in shared host memory. Rank 0 lists what can be done, a *batch* at a time, and
// every worker issues the batches, and nothing else, in that order.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "client/backends/host/board.h"
#include "common/core/limits.h"
#include "gradkv/experimental.h"

namespace gradkv {

struct Task {
  enum class Kind : std::uint8_t {
    kPushPull,  // A round whose result somebody wants.
    kPush,      // One whose result nobody does.
    kPull,      // The value, for whoever is pulling it. All must take part.
    kHold,      // The first half of a round: Stage::kReduce.
    kHoldPull,  // The same, and somebody wants the average.
    kApply,     // The second half, whose owners have the gradient already.
    kSkip,      // A round to which nobody gave a gradient.
    kDrop,      // One that also drops the held average.

    // A worker is leaving, so no later round can close, and the ring ends here. If some stay, all
    // first copy their values to the host, where those can still pull them.
    kEnd,
    kSpillAndEnd,
  };

  std::uint32_t key = 0;
  Kind kind = Kind::kSkip;
  std::uint64_t row_round = 0;  // For a pull: the last round of rows that every owner has applied.
  double carry = 0;             // For Stage::kReduce.

  bool holds() const { return kind == Kind::kHold || kind == Kind::kHoldPull; }
  bool reduces() const { return kind == Kind::kPushPull || kind == Kind::kPush || holds(); }
  bool runs_pass() const { return reduces() || kind == Kind::kApply; }
  bool gathers() const {
    return kind == Kind::kPushPull || kind == Kind::kPull || kind == Kind::kApply ||
           kind == Kind::kHoldPull;
  }
};

// A worker's wish to read rows, which needs no place in the order. See Errands.
struct Errand {
  std::size_t key = 0;
  Array array = Array::kValue;
  Ref block = 0;  // A RowBlock, whose rows are to be filled in.
  std::size_t block_bytes = 0;
  std::array<std::atomic<bool>, kMaxWorkers> open = {};  // Each rank clears its own.
};

// One worker's part of the schedule. Only that worker writes to it, apart from the answers
// in `pulls_heard` and `errand`.
struct alignas(64) Desk {
  std::atomic<std::uint64_t> batches_taken = 0;
  std::atomic<std::uint64_t> buckets_issued = 0;
  std::atomic<std::chrono::steady_clock::time_point> last_seen;  // Tells a frozen worker apart.
  std::atomic<bool> leaving = false;
  std::atomic<bool> ended = false;

  // A ring of the keys that it wants to pull.
  std::atomic<std::uint64_t> pulls_asked = 0;
  std::atomic<std::uint64_t> pulls_heard = 0;
  std::array<std::uint32_t, 1024> pulls = {};

  Errand errand;

  // Rank 0's only. The next batch replaces this one once all have taken it.
  std::atomic<std::uint64_t> batches = 0;
  std::size_t block_bytes = 0;
  std::size_t num_tasks = 0;
  std::array<Task, 4096> tasks = {};
};

using Desks = Board<Desk>;

}  // namespace gradkv
