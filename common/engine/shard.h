#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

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
  Shard(Pool& pool, DType dtype, std::size_t size, const Optimizer& optimizer);

  // What an element costs its owner: the value, and the state that the rule keeps.
  static std::size_t BytesPerElement(DType dtype, const Optimizer& optimizer);

  std::byte* value() const { return value_.data(); }

  // Changing the rule takes two calls, so that owners can agree between them. Reserve allocates
  // what the new rule needs beyond what is here, and changes nothing. Reset cannot fail.
  State Reserve(const Optimizer& optimizer) const;
  void Reset(const Optimizer& optimizer, State reserved);

  // Adds reserved state and keeps the rest, as when a schedule turns momentum on.
  void Extend(State reserved);

  // Counts a step and describes it. The caller adds the gradients and outs, and must run it.
  Pass NextPass(const Optimizer& optimizer);

  // Leaves the value in place for the other workers when the shard goes.
  void AbandonValue() { value_.Abandon(); }

 private:
  Pool* pool_;
  DType dtype_;
  std::size_t size_;
  Buffer value_;
  State state_;
  std::array<bool, kStateSlots> written_ = {};
  std::uint64_t steps_ = 0;
};

}  // namespace gradkv
