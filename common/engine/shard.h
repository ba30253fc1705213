#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#include "common/engine/rows.h"
#include "common/kernels/pass.h"
#include "common/memory/pool.h"
#include "gradkv/optimizer.h"

namespace gradkv {

// What an owner keeps for its slice of a key: the value, the optimizer's state and the step
// count. It never touches that memory, so it serves the host and a GPU alike. Not thread-safe.
class Shard {
 public:
  struct State {
    std::array<Buffer, kStateSlots> slots;
    Buffer master;
  };

  // The value is uninitialised. `pool` must outlive the shard.
  Shard(Pool& pool, DType dtype, std::size_t size, const Optimizer& optimizer,
        bool holds_average = false);

  // What an element costs its owner: the value, the state that the rule keeps, and the average.
  static std::size_t BytesPerElement(DType dtype, const Optimizer& optimizer,
                                     bool holds_average = false);

  std::byte* value() const { return value_.data(); }
  std::size_t size() const { return size_; }

  // Changing the rule takes two calls, so that owners can agree between them. Reserve allocates
  // what the new rule needs beyond what is here, and changes nothing. Reset cannot fail.
  State Reserve(const Optimizer& optimizer) const;
  void Reset(const Optimizer& optimizer, State reserved);

  // Adds reserved state and keeps the rest, as when a schedule turns momentum on.
  void Extend(State reserved);

  // Counts a step and describes it. The caller adds the gradients and outs, and must run it.
  Pass NextPass(const Optimizer& optimizer);

  // The same for a round of rows, of which the caller runs only some elements. The others may then
  // no longer count as fresh, so `fill` first gives new arrays their initial value.
  using Fill = std::function<void(float* array, std::size_t size, float value)>;
  static void FillOnCpu(float* array, std::size_t size, float value);
  Pass NextPass(const RowTerms& terms, const Fill& fill);

  std::uint64_t steps() const { return steps_; }
  KeyProgress progress() const { return {steps_, written_}; }
  void set_steps(std::uint64_t steps) { steps_ = steps; }

  // Null for state that nothing has written.
  const std::byte* Find(Array array) const;

  // Stage::kReduce. The pass leaves the average of `workers` gradients here, in fp32, as if each
  // had added its part of `carry` times the last one.
  Pass AveragingPass(int workers, double carry);
  const float* average() const { return reinterpret_cast<const float*>(Find(Array::kAverage)); }
  void DropAverage() { has_average_ = false; }

  // Leaves the arrays in place for the other workers when the shard goes.
  void Abandon();

 private:
  // Allocates the array if nobody has, and says whether this is its first use.
  std::pair<float*, bool> Use(Array array);
  Pass PassTo(void* value, DType dtype) const;

  Pool* pool_;
  DType dtype_;
  std::size_t size_;
  Buffer value_;
  State state_;
  Buffer average_;
  bool has_average_ = false;
  std::bitset<kNumArrays> written_;
  std::uint64_t steps_ = 0;
};

}  // namespace gradkv
