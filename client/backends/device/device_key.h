#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "client/backends/device/ring.h"
#include "client/runtime/row_exchange.h"
#include "client/runtime/shm/control_block.h"
#include "common/engine/partition.h"
#include "common/engine/shard.h"

namespace gradkv {

// One worker's latest push of one key, in shared host memory. Rank 0 reads it.
struct alignas(64) Announcement {
  Arrivals arrivals;  // Rank 0's is the key's.
  std::atomic<std::uint64_t> round = 0;
  Optimizer optimizer;
  double carry = 0;
  Stage stage = Stage::kWhole;
  bool has_gradient = false;
  bool wants_result = false;

  // Its arrays are there only once the ring has ended, and hold all of this worker's slices.
  RowDescriptor rows;
  std::array<bool, kNumReadableArrays> lost = {};  // The host had no room for that one.
};

// What one worker knows about a key. The owners are GPUs, numbered by rank and then by device.
struct DeviceKey {
  struct Own {
    std::size_t gpu;  // Among this worker's.
    Slice slice;
    Shard shard;
    Offload::Notes notes = {};
  };

  std::string name;
  DType dtype = DType::kFloat32;
  std::size_t size = 0;
  std::vector<Slice> slices;
  std::vector<Own> own;           // In the order of the slices.
  std::uint64_t last_bucket = 0;  // Of its latest job that was issued, counted from 1.

  std::shared_ptr<ControlBlock<Announcement>> control;
  std::size_t index = 0;

  Announcement& announcement(int rank) const { return control->at(rank, index); }

  using Range = std::pair<std::size_t, std::size_t>;
  Range RangeOf(const Ring& ring, int rank) const;  // The elements on that rank's GPUs.

  // Once the ring has ended: the part of an array that a worker of this host has spilled. Null for
  // state that nothing has written.
  const std::byte* Spilled(SharedHeap& heap, int rank_on_host, Array array,
                           std::size_t elements) const;

  // Copies the runs in that part, which is `range`, to their places in `out`.
  void ReadSpilled(SharedHeap& heap, int rank_on_host, Range range, Array array, float unwritten,
                   const Rows& rows, void* out) const;
};

}  // namespace gradkv
