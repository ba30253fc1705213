#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "common/engine/partition.h"
#include "gradkv/tensor.h"

namespace gradkv {

// Keys that share one reduce-scatter, one update launch and one all-gather.
//
// NCCL gives every owner the same count, so a bucket is one *column* for each owner, as long as
// the fullest. Each column holds *pieces* of that owner's slices. A key that does not fit goes on
// in the next bucket, so the memory in use does not depend on the keys' sizes.
struct Bucket {
  struct Piece {
    std::size_t key;  // Among those that were planned.
    int owner;
    std::size_t in_key;
    std::size_t in_slice;
    std::size_t in_column;
    std::size_t size;
  };

  std::vector<Piece> pieces;
  std::vector<std::size_t> keys;
  bool last_key_goes_on = false;
  std::size_t column = 0;  // Elements, like every size here.
};

// Each piece starts on a multiple of this, so that it can be moved by vectors, and so that no block
// of narrow state is in two buckets.
inline constexpr std::size_t kPieceAlignment = Partition::kUnitElements;

// Fills buckets with the keys in order. `most_column` is at least kPieceAlignment.
std::vector<Bucket> PlanBuckets(std::span<const std::span<const Slice>> keys, int owners,
                                std::size_t most_column, std::size_t most_keys);

// What an element takes in a bucket: room for its sum, and for its result if that is narrower.
std::size_t BucketBytesPerElement(DType dtype);

}  // namespace gradkv
