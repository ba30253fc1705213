#include "common/engine/footprint.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "common/core/tensor.h"
#include "common/engine/buckets.h"
#include "common/engine/shard.h"

namespace gradkv {

std::size_t KeyCost::BytesOf(std::size_t elements) const {
  const std::size_t width =
      (keeps_value ? DTypeSize(dtype) : 0) + (holds_average ? sizeof(float) : 0);
  return (elements * width) + Shard::StateBytes(optimizer, elements) +
         Shard::MasterBytes(dtype, optimizer, elements);
}

KeyCost KeyCost::WithRoomForAdam() const {
  const bool has_state =
      Shard::StateBytes(optimizer, 1) + Shard::MasterBytes(dtype, optimizer, 1) > 0;
  if (!IsTrainable(dtype) || has_state) return *this;
  return {size, dtype, Adam{}, holds_average, keeps_value};
}

// Near the 25 MiB of DistributedDataParallel's buckets. It has not been tuned on NVLink.
std::size_t MostBlockBytes(std::size_t room) { return std::min(room / 16, std::size_t{32} << 20); }

std::size_t BucketGrowth(DType dtype) { return BucketBytesPerElement(dtype) / DTypeSize(dtype); }

std::size_t BlockBytes(const Partition& partition, std::size_t growth, std::size_t most) {
  const std::size_t owners = partition.bytes_by_owner().size();
  const std::size_t wanted = owners * std::ranges::max(partition.bytes_by_owner()) * growth;
  return std::max(owners * kPieceAlignment * sizeof(double), std::min(std::bit_ceil(wanted), most));
}

std::size_t FullestGpuBytes(std::span<const KeyCost> keys, int gpus, std::size_t most_block) {
  Partition partition(gpus);
  std::vector<std::size_t> bytes(static_cast<std::size_t>(gpus));
  std::size_t growth = 1;
  for (const KeyCost& key : keys) {
    growth = std::max(growth, BucketGrowth(key.dtype));
    for (const Slice& slice : partition.Place(key.size, DTypeSize(key.dtype))) {
      bytes[slice.owner] += key.BytesOf(slice.size);
    }
  }
  return std::ranges::max(bytes) + (gpus > 1 ? BlockBytes(partition, growth, most_block) : 0);
}

std::optional<int> GpusToFit(std::span<const KeyCost> keys, int gpus, std::size_t room,
                             std::size_t most_block) {
  constexpr std::size_t kMostWorthNaming = 256;
  std::size_t total = 0;
  for (const KeyCost& key : keys) total += key.BytesOf(key.size);
  for (std::size_t count = std::max<std::size_t>(gpus + 1, total / (room + 1));
       count <= kMostWorthNaming; count += 1 + (count / 16)) {
    if (FullestGpuBytes(keys, static_cast<int>(count), most_block) <= room) return count;
  }
  return std::nullopt;
}

}  // namespace gradkv
