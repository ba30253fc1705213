#include "client/backends/device/device_key.h"

#include <algorithm>

#include "common/core/error.h"

namespace gradkv {

std::pair<std::size_t, std::size_t> DeviceKey::RangeOf(int first_owner, int end_owner) const {
  const auto start_of = [this](int owner) {
    const auto slice = std::ranges::lower_bound(slices, owner, {}, &Slice::owner);
    return slice == slices.end() ? size : slice->begin;
  };
  return {start_of(first_owner), start_of(end_owner)};
}

const std::byte* DeviceKey::Spilled(SharedHeap& heap, int rank, Array array,
                                    std::size_t bytes) const {
  const Announcement& theirs = announcement(rank);
  const Ref ref = theirs.rows.arrays[static_cast<int>(array)];
  if (theirs.lost[static_cast<int>(array)] || (ref == 0 && array == Array::kValue)) {
    throw MakeError(ErrorCode::kResourceExhausted,
                    "pull of {}: a worker has closed the store, and the host had no room to keep "
                    "rank {}'s part. Pull before any worker closes, with a barrier between.",
                    Quote(name), rank);
  }
  return ref == 0 ? nullptr : heap.Resolve(ref, bytes);
}

}  // namespace gradkv
