// What the workers of a host tell each other about a key, in shared memory.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "client/runtime/row_exchange.h"
#include "client/runtime/shm/shared_heap.h"
#include "common/core/limits.h"
#include "common/engine/completion.h"
#include "common/engine/footprint.h"
#include "gradkv/optimizer.h"

namespace gradkv {

// How far a key has come. A worker publishes round n + 1 only after it has taken the result of
// round n, and no round is ready until all have published. So a value never changes under a reader,
// and needs no lock or second copy.
struct RoundCounters {
  Arrivals pushes;  // Of the workers. Once they are complete, the round is ready,
  Arrivals slices;  // and once those of the owners are, it is closed.
  std::atomic<std::uint64_t> skipped_round = 0;  // The latest to which nobody gave a gradient.
};

// One worker's latest push of one key. Only that worker writes to it, apart from the counts.
struct alignas(64) PushDescriptor {
  struct Gradient {
    Ref data = 0;
    std::size_t gap = 0;  // A staged copy leaves out these bytes: its worker's own slice.
  };

  RoundCounters counters;  // Rank 0's is the key's.
  Ref value = 0;           // Of this worker's shard.
  Ref average = 0;
  std::array<std::atomic<std::uint64_t>, 2> chunks_added = {};  // See ChainedSum.

  alignas(64) std::atomic<std::uint64_t> pushed_round = 0;
  std::atomic<std::uint64_t> applied_round = 0;
  Optimizer optimizer;
  double carry = 0;
  Stage stage = Stage::kWhole;
  std::uint32_t num_gradients = 0;
  std::uint32_t num_outs = 0;  // Those in shared memory, which the owners write.
  bool collects = false;       // It has others, which it fills from the owners' values.
  bool shares = false;         // One is its view of the shared value.
  std::array<Gradient, kMaxDevices> gradients = {};
  std::array<Ref, kMaxDevices> outs = {};

  RowDescriptor rows;

  // What a push of one tensor uses.
  void Prefetch() const {
    __builtin_prefetch(&pushed_round);
    __builtin_prefetch(&num_gradients);
    __builtin_prefetch(gradients.data());
    __builtin_prefetch(outs.data());
  }
};

static_assert(sizeof(PushDescriptor) == kDescriptorBytes);
static_assert(std::is_trivially_copyable_v<Optimizer>);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

}  // namespace gradkv
