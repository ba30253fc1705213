#include "common/engine/buckets.h"

#include <algorithm>

#include "common/core/tensor.h"
#include "common/device/launcher.h"

namespace gradkv {

std::vector<Bucket> PlanBuckets(std::span<const std::span<const Slice>> keys, int owners,
                                std::size_t most_column, std::size_t most_keys) {
  most_column -= most_column % kPieceAlignment;
  std::vector<Bucket> buckets;
  std::vector<std::size_t> filled;
  for (std::size_t key = 0; key < keys.size(); ++key) {
    std::vector<std::size_t> placed(keys[key].size());
    for (bool goes_on = true; goes_on;) {
      if (buckets.empty() || buckets.back().last_key_goes_on ||
          buckets.back().keys.size() == most_keys) {
        buckets.emplace_back();
        filled.assign(static_cast<std::size_t>(owners), 0);
      }
      Bucket& bucket = buckets.back();
      bucket.keys.push_back(key);
      goes_on = false;
      for (std::size_t i = 0; i < placed.size(); ++i) {
        const Slice& slice = keys[key][i];
        std::size_t& in_column = filled[slice.owner];
        const std::size_t size = std::min(slice.size - placed[i], most_column - in_column);
        if (size > 0) {
          bucket.pieces.push_back(
              {key, slice.owner, slice.begin + placed[i], placed[i], in_column, size});
        }
        in_column += RoundUp(size, kPieceAlignment);
        placed[i] += size;
        bucket.column = std::max(bucket.column, in_column);
        goes_on |= placed[i] < slice.size;
      }
      bucket.last_key_goes_on = goes_on;
    }
  }
  return buckets;
}

std::size_t BucketBytesPerElement(DType dtype) {
  const std::size_t wire = WireSize(WireOf(dtype));
  return wire == DTypeSize(dtype) ? wire : wire + DTypeSize(dtype);
}

}  // namespace gradkv
