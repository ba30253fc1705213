#include "client/backends/local/local_rows.h"

#include "common/optim/optimizer.h"
#include "common/trace/trace.h"

namespace gradkv {

void LocalRows::Apply(KeyId id, std::span<const RowBlock* const> blocks) {
  LocalKey& key = keys_[id];
  if (!key.shard) return;
  const std::size_t begin = key.own.offset / DTypeSize(key.dtype);
  const auto runs = Merge(blocks, begin, begin + key.shard->size(), key.dtype);
  if (blocks.front()->terms.measures) {
    key.shard->norms() = MeasureRuns(runs, key.dtype);
    return;
  }
  RunOnCpu(key.shard->BeginRowRound(blocks.front()->terms, Shard::FillOnCpu), runs);
  PublishArrays(key);
}

void LocalRows::Read(const RowRequest& request, const Rows& rows, void* out) const {
  const trace::Span span(trace::Kind::kCopy, {.bytes = request.rows.front().bytes()});
  const LocalKey& key = keys_[request.key];
  const StateDType state_dtype = StateDTypeOf(request.optimizer);
  const std::size_t row_width = request.dealt.by_row ? request.dealt.width : 0;
  for (const LocalKey::Part& part : key.parts) {
    const std::size_t begin = part.offset / DTypeSize(key.dtype);
    const std::size_t size = part.bytes / DTypeSize(key.dtype);
    StoredArray slice{nullptr, request.array, key.dtype, state_dtype, size, begin, row_width};
    slice.data = Find(key, part, request.array, slice.bytes());
    GatherRuns(rows, begin, begin + size, slice, InitialValue(request.array, request.optimizer),
               out);
  }
}

const std::byte* LocalRows::Find(const LocalKey& key, const LocalKey::Part& part, Array array,
                                 std::size_t bytes) const {
  if (array == Array::kValue) return part.value;
  const Ref ref = key.descriptor(part.owner).rows.arrays[static_cast<int>(array)];
  return ref == 0 ? nullptr : group_.heap()->Resolve(ref, bytes);
}

void LocalRows::PublishArrays(const LocalKey& key) const {
  if (!key.shard) return;
  for (int array = 0; array < kNumReadableArrays; ++array) {
    const std::byte* const data = key.shard->Find(static_cast<Array>(array));
    key.descriptor(group_.rank()).rows.arrays[array] = data ? group_.heap()->Locate(data, 0) : 0;
  }
}

}  // namespace gradkv
