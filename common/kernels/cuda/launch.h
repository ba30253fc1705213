// The arguments of the GPU kernels. Each launch serves many tensors. Its table travels as the
// kernel's parameter, so it needs no GPU memory and no copy of its own.
#pragma once

#include <cstdint>

#include "common/kernels/pass.h"
#include "common/optim/narrow_state.h"
#include "gradkv/experimental.h"

namespace gradkv {

// A block works on one *tile* of one task. Each thread takes four elements at a time.
inline constexpr unsigned kBlockThreads = 256;
inline constexpr unsigned kTileElements = kBlockThreads * 4 * 4;

// A pass with one gradient and at most one out, of float32, float16 or bfloat16.
struct UpdateTask {
  const void* gradient;
  const void* weights;
  void* value;
  void* out;
  float* master;
  void* state[kStateSlots];   // In float32 they point to the task's first element. Otherwise these
  std::uint64_t state_begin;  // four are as in a Pass.
  std::uint64_t state_size;
  std::uint32_t origin;
  Step step;
  DType dtype;
  DType gradient_dtype;
  bool aligned;  // Every array allows loads of four elements.
  std::uint64_t size;
};

// How a move reads or writes an element. A narrower one keeps the low bits, and the 16-bit floats
// convert to and from float32. The last two write no elements: they add to one Norms, or to one
// 64-bit digest.
enum class Lane : std::uint8_t {
  kZero,
  kBits8,
  kBits16,
  kBits32,
  kFloat16,
  kBFloat16,
  kNorms,
  kDigest,
};

constexpr unsigned LaneSize(Lane lane) {
  if (lane == Lane::kBits32) return 4;
  return lane == Lane::kBits8 || lane == Lane::kZero ? 1 : 2;
}

// Packs, unpacks or measures.
struct MoveTask {
  const void* from;
  void* to;
  std::uint64_t size;
  Lane from_lane;
  Lane to_lane;
  bool aligned;
  const std::uint64_t* unless_equal = nullptr;  // Two digests. If they match, it does nothing.
};

template <typename Task, unsigned kTasks>
struct Launch {
  static constexpr unsigned kCapacity = kTasks;

  const std::uint32_t* cancelled = nullptr;  // If this is set when it runs, it does nothing.
  std::uint32_t count = 0;
  std::uint32_t blocks = 0;
  std::uint32_t first_block[kTasks];
  Task tasks[kTasks];
};

using UpdateLaunch = Launch<UpdateTask, 192>;

// Narrow state has a kernel of its own, so that its registers do not slow the usual one. A launch
// has one kind or the other, and no two of its tasks share a block of narrow state.
GRADKV_ANYWHERE bool IsNarrow(const UpdateTask& task) {
  return task.step.state_dtype != StateDType::kFloat32;
}

// Its tiles start with the block of state, so many elements before its own first.
GRADKV_ANYWHERE unsigned LeadOf(const UpdateTask& task) {
  return IsNarrow(task) ? task.state_begin % narrow::kBlock : 0;
}

using MoveLaunch = Launch<MoveTask, 448>;

// The driver queues a launch's whole parameter, and blocks when it has no more room for those.
using ShortMoveLaunch = Launch<MoveTask, 16>;

template <typename To, typename From>
void CopyTasks(const From& from, To& to) {
  to.cancelled = from.cancelled;
  to.count = from.count;
  to.blocks = from.blocks;
  for (unsigned i = 0; i < from.count; ++i) {
    to.first_block[i] = from.first_block[i];
    to.tasks[i] = from.tasks[i];
  }
}

// The most that a kernel's parameters may take, since CUDA 12.1.
static_assert(sizeof(UpdateLaunch) <= 32764 && sizeof(MoveLaunch) <= 32764);

}  // namespace gradkv
