#include "client/backends/device/device_key.h"

#include <algorithm>

#include "common/core/error.h"
#include "common/core/tensor.h"

namespace gradkv {

DeviceKey::Range DeviceKey::RangeOf(const Ring& ring, int rank) const {
  const auto start_of = [this](int owner) {
    const auto slice = std::ranges::lower_bound(slices, owner, {}, &Slice::owner);
    return slice == slices.end() ? size : slice->begin;
  };
  return {start_of(ring.starts[rank]), start_of(ring.starts[rank + 1])};
}

const std::byte* DeviceKey::Spilled(SharedHeap& heap, int rank_on_host, Array array,
                                    std::size_t elements) const {
  const Announcement& theirs = announcement(rank_on_host);
  const Ref ref = theirs.rows.arrays[static_cast<int>(array)];
  if (theirs.lost[static_cast<int>(array)] || (ref == 0 && array == Array::kValue)) {
    throw MakeError(ErrorCode::kResourceExhausted,
                    "pull of {}: a worker has closed the store, and a host had no room to keep "
                    "its part. Pull before any worker closes, with a barrier between.",
                    Quote(name));
  }
  return ref == 0 ? nullptr : heap.Resolve(ref, elements * DTypeSize(DTypeOf(array, dtype)));
}

void DeviceKey::ReadSpilled(SharedHeap& heap, int rank_on_host, Range range, Array array,
                            float unwritten, const Rows& rows, void* out) const {
  const auto [begin, end] = range;
  if (begin == end) return;
  GatherRuns(rows, begin, end, {Spilled(heap, rank_on_host, array, end - begin), array, dtype},
             unwritten, out);
}

}  // namespace gradkv
