#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#include "common/engine/round.h"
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

  struct Role {
    std::size_t origin = 0;  // Its first element in the key.
    bool holds_average = false;
    bool is_state = false;      // For the ledger.
    std::size_t row_width = 0;  // If its owner has whole rows, so that state can go by them.
  };

  // By default it allocates the value, uninitialised. With an empty `value` it has none, and the
  // caller points each pass at the framework's weights. `pool` must outlive the shard.
  Shard(Pool& pool, DType dtype, std::size_t size, const Optimizer& optimizer,
        Role role = {0, false, false, 0}, std::optional<Buffer> value = {});

  // What so many elements cost their owner, beside the value and the average.
  static std::size_t StateBytes(const Optimizer& optimizer, std::size_t size);
  static std::size_t MasterBytes(DType dtype, const Optimizer& optimizer, std::size_t size);

  std::byte* value() const { return value_.data(); }
  void EnsureValue();
  void MakeRoomForAverage(DType dtype);  // The constructor's is for float32.
  DType average_dtype() const { return average_dtype_; }
  std::byte* room_for_average() const { return average_.data(); }
  std::size_t size() const { return size_; }

  // Changing the rule takes two calls, so that owners can agree between them. Reserve allocates
  // what the new rule needs beyond what is here, and changes nothing. Reset cannot fail.
  State Reserve(const Optimizer& optimizer) const;
  void Reset(const Optimizer& optimizer, State reserved);

  // Adds reserved state and keeps the rest, as when a schedule turns momentum on.
  void Extend(State reserved);

  // A round of rows runs only some elements. The others may then no longer count as fresh, so a
  // Fill first gives new arrays their initial value.
  using Fill = std::function<void(float* array, std::size_t size, float value)>;
  static void FillOnCpu(float* array, std::size_t size, float value);

  // Returns the pass that the caller must run, if the round has one. The caller adds the outs, and
  // the gradients unless the pass has the held average for one. `key` is for errors.
  std::optional<Pass> BeginRound(std::string_view key, Decision decision,
                                 const Optimizer& optimizer, int workers, const Fill& fill = {});
  Pass BeginRowRound(const RowTerms& terms, const Fill& fill);

  std::uint64_t steps() const { return steps_; }
  KeyProgress progress() const { return {steps_, written_}; }
  void set_steps(std::uint64_t steps) { steps_ = steps; }

  // Null for state that nothing has written.
  const std::byte* Find(Array array) const;
  StoredArray View(Array array) const;

  const void* average() const { return held_; }
  Norms& norms() { return norms_; }  // Of the average. A pass on the CPU fills them in.

  // Leaves the arrays in place for the other workers when the shard goes.
  void Abandon();

 private:
  // Allocates the array if nobody has, and says whether this is its first use.
  std::pair<void*, bool> Use(Array array);
  std::size_t BytesOf(Array array, const Optimizer& rule) const;
  void FillArray(Array array, float value, const Fill& fill) const;
  Pass CountStep(const Optimizer& optimizer);
  Pass PassTo(void* value, DType dtype) const;

  Pool* pool_;
  DType dtype_;
  std::size_t size_;
  Role role_;
  Optimizer rule_;  // As it was chosen, which fixes the form of the state.
  Buffer value_;
  State state_;
  Buffer average_;
  DType average_dtype_ = DType::kFloat32;
  const void* held_ = nullptr;  // In `average_`, while that has one.
  Norms norms_;
  std::bitset<kNumArrays> written_;
  std::uint64_t steps_ = 0;
};

}  // namespace gradkv
