#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "client/backends/host/board.h"
#include "common/engine/partition.h"
#include "common/engine/shard.h"

namespace gradkv {

// One worker's latest push of one key, in shared host memory. Rank 0 reads it.
struct alignas(64) Announcement {
  std::atomic<std::uint64_t> arrivals = 0;  // Rank 0's counts everyone's pushes, of all rounds.
  std::atomic<std::uint64_t> round = 0;
  Optimizer optimizer;
  bool has_gradient = false;
  bool wants_result = false;

  // Once the ring has ended: where this worker's slices of the value are, one after another.
  Ref spilled = 0;
};

// What one worker knows about a key. The owners are GPUs, numbered by rank and then by device.
struct DeviceKey {
  struct Own {
    std::size_t gpu;  // Among this worker's.
    Slice slice;
    Shard shard;
  };

  std::string name;
  DType dtype = DType::kFloat32;
  std::size_t size = 0;
  std::vector<Slice> slices;
  std::vector<Own> own;  // In the order of the slices.

  std::shared_ptr<Board<Announcement>> board;
  std::size_t index = 0;

  Announcement& announcement(int rank) const { return board->at(rank, index); }
};

}  // namespace gradkv
