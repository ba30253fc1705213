// What a set of keys takes on the fullest GPU of a store, before any is allocated.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "common/engine/partition.h"
#include "gradkv/optimizer.h"
#include "gradkv/tensor.h"

namespace gradkv {

// What a worker keeps in shared memory for each key of a round on the CPU.
inline constexpr std::size_t kDescriptorBytes = 1088;

// What an owner keeps on its GPU for each key whose shard is offloaded: two digests and the norms.
inline constexpr std::size_t kOffloadRecordBytes = 40;

struct KeyCost {
  std::size_t size;
  DType dtype;
  Optimizer optimizer;
  bool holds_average = false;
  bool keeps_value = true;

  std::size_t BytesOf(std::size_t elements) const;  // All that an owner keeps for so many.

  // A key that has no rule yet may get one, and Adam's state is the most that is usual.
  KeyCost WithRoomForAdam() const;
};

// The most that one of a GPU's two bucket blocks takes, where the store may hold `room` bytes.
std::size_t MostBlockBytes(std::size_t room);

// A block is as large as the keys need, within its bounds. `growth` is the most that a key's bytes
// grow in a bucket.
std::size_t BlockBytes(const Partition& partition, std::size_t growth, std::size_t most);
std::size_t BucketGrowth(DType dtype);

// Its shards, and the one block without which several GPUs can run no round.
std::size_t FullestGpuBytes(std::span<const KeyCost> keys, int gpus, std::size_t most_block);

// A number of GPUs above `gpus`, and near the least, on which the keys fit.
std::optional<int> GpusToFit(std::span<const KeyCost> keys, int gpus, std::size_t room,
                             std::size_t most_block);

}  // namespace gradkv
