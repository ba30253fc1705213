#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "client/backends/cpu_round/local_key.h"
#include "client/runtime/shm/shm_coordinator.h"
#include "common/kernels/cpu/batch.h"

namespace gradkv {

// A reduce with no copy of any gradient: workers take turns to add theirs to the owners' averages,
// which are in shared memory. The turns go by rank, so the sum has the bits of one owner's pass.
// The last worker also divides and takes the norms.
//
// Each follows the one before it chunk by chunk, while that is still in the cache. Even and odd
// chunks are two chains. In the odd one the first two workers swap, which changes no bit, so that
// they have the same work. Make one once every worker has published.
class ChainedSum {
 public:
  ChainedSum(ShmCoordinator& group, LocalKey& key, std::uint64_t round);

  // Adds this worker's gradients to a few more chunks. False if none is ready for it.
  bool Add(const Tensors& gradients, CpuBatch& batch) const;

  // Tells the others, once that batch has run. True if this worker has added to every chunk.
  static bool PassOn(const LocalKey& key, int rank, std::uint64_t round);

  // The first rank of each chain that could add more. There is none once the sum is complete.
  std::vector<int> Awaited() const;

 private:
  std::size_t DoneBy(int rank, std::size_t chain) const;
  void AddChunk(std::size_t chunk, const Tensors& gradients, CpuBatch& batch) const;

  ShmCoordinator& group_;
  LocalKey& key_;
  const std::uint64_t round_;
  double carry_ = 0;
  std::array<std::vector<int>, 2> chains_;  // The ranks that have a gradient, in turn.
};

}  // namespace gradkv
