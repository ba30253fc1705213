#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "client/backends/host/exchange.h"
#include "client/backends/host/group.h"
#include "client/backends/host/row_stager.h"

namespace gradkv {

// What one worker tells the others about a key's rows, in shared memory.
struct RowPost {
  std::atomic<std::uint64_t> posted_round = 0;
  std::atomic<std::uint64_t> applied_round = 0;
  Ref block = 0;
  std::size_t block_bytes = 0;

  // Where the others can read its part of each array. Zero for state that nothing has written.
  std::array<Ref, kNumReadableArrays> arrays = {};
};

// A backend's shards, wherever they are, as a round of rows sees them.
class RowKeeper {
 public:
  virtual ~RowKeeper() = default;

  virtual std::string_view name(KeyId key) const = 0;
  virtual RowPost& post(KeyId key, int rank) const = 0;

  // Applies every worker's rows, by rank, to this worker's shards, and returns once that is done.
  virtual void Apply(KeyId key, std::span<const RowBlock* const> blocks) = 0;

 protected:
  // The blocks' runs in the slice [begin, end). Valid until the next call.
  std::span<const RunMerger::Merged> Merge(std::span<const RowBlock* const> blocks,
                                           std::size_t begin, std::size_t end, DType key_dtype);

 private:
  RunMerger merger_;
};

// Runs rounds of rows among the workers of one host. Each posts its block. Once all have, each
// picks its own runs out of every block and applies them. A push ends when all have done that.
//
// So no round can begin while a worker that has finished the last one reads the result.
class RowExchange final : public Exchange {
 public:
  RowExchange(Group& group, CallQueue& queue, RowKeeper& keeper)
      : group_(group), queue_(queue), keeper_(keeper) {}

  Outcome Progress() override;
  Stall Explain(KeyId key, std::uint64_t round) override;
  void Halt() noexcept override {}

 private:
  using Mark = std::atomic<std::uint64_t> RowPost::*;

  std::vector<int> Behind(KeyId key, Mark mark, std::uint64_t round) const;
  void Apply(KeyId key, std::uint64_t round);

  Group& group_;
  CallQueue& queue_;
  RowKeeper& keeper_;
  std::vector<const Operation*> open_;
};

}  // namespace gradkv
