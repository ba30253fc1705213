#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "client/runtime/exchange.h"
#include "client/runtime/row_stager.h"
#include "client/runtime/shm/shm_coordinator.h"

namespace gradkv {

// What one worker tells the others about a key's rows, in shared memory.
struct RowDescriptor {
  std::atomic<std::uint64_t> pushed_round = 0;
  std::atomic<std::uint64_t> applied_round = 0;
  Ref block = 0;
  std::size_t block_bytes = 0;

  // Where the others can read its part of each array. Zero for state that nothing has written.
  std::array<Ref, kNumReadableArrays> arrays = {};
};

// A backend's shards, wherever they are, as a round of rows sees them.
class RowOwner {
 public:
  virtual ~RowOwner() = default;

  virtual std::string_view name(KeyId key) const = 0;
  virtual RowDescriptor& descriptor(KeyId key, int rank) const = 0;

  // Applies every worker's rows, by rank, to this worker's shards, and returns once that is done.
  // Throws unless all have the same terms. `bytes` is for the trace.
  void ApplyRound(KeyId key, std::uint64_t round, std::span<const RowBlock* const> blocks,
                  std::size_t bytes);

 protected:
  virtual void Apply(KeyId key, std::span<const RowBlock* const> blocks) = 0;

  // The blocks' runs in the slice [begin, end). Valid until the next call.
  std::span<const RunMerger::Merged> Merge(std::span<const RowBlock* const> blocks,
                                           std::size_t begin, std::size_t end, DType key_dtype);

 private:
  RunMerger merger_;
};

// Runs rounds of rows among the workers of one host. Each publishes its block. Once all have, each
// picks its own runs out of every block and applies them. A push ends when all have done that.
//
// So no round can begin while a worker that has finished the last one reads the result.
class RowExchange final : public Exchange {
 public:
  RowExchange(ShmCoordinator& group, CallQueue& queue, RowOwner& owner)
      : group_(group), queue_(queue), owner_(owner) {}

  Outcome Progress() override;
  Stall Explain(KeyId key, std::uint64_t round) override;
  void Halt() noexcept override {}

 private:
  using Mark = std::atomic<std::uint64_t> RowDescriptor::*;

  std::vector<int> Behind(KeyId key, Mark mark, std::uint64_t round) const;
  void Apply(KeyId key, std::uint64_t round);

  ShmCoordinator& group_;
  CallQueue& queue_;
  RowOwner& owner_;
  std::vector<const Operation*> open_;
};

}  // namespace gradkv
