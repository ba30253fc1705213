#include "client/runtime/row_stager.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "common/core/error.h"
#include "common/core/tensor.h"
#include "common/engine/dealing.h"
#include "common/trace/trace.h"

namespace gradkv {
namespace {

static_assert(std::is_trivially_copyable_v<RowBlock>);

template <typename T>
void Append(const RowRequest& request, const TensorView& tensor, GpuSet& gpus,
            std::vector<std::int64_t>& ids) {
  std::vector<T> given(tensor.size());
  gpus.Read(tensor, 0, given.data(), tensor.bytes());
  for (const T id : given) {
    if (std::cmp_less(id, 0) || std::cmp_greater_equal(id, request.num_rows)) {
      throw MakeError(ErrorCode::kInvalidArgument,
                      "{}: row_ids has {} at position {}, and the key has {} rows. Pass ids from 0 "
                      "up to that, or make the key larger.",
                      request.label, id, ids.size(), request.num_rows);
    }
    ids.push_back(static_cast<std::int64_t>(id));
  }
}

template <typename... Types>
void AppendAnyOf(const RowRequest& request, const TensorView& tensor, GpuSet& gpus,
                 std::vector<std::int64_t>& ids) {
  ((tensor.dtype == DTypeOf<Types>() ? Append<Types>(request, tensor, gpus, ids) : void()), ...);
}

std::size_t BlockBytes(const RowRequest& request, std::size_t num_ids) {
  std::size_t bytes = RowBlock::RowsOffset(num_ids);
  for (const TensorView& rows : request.rows) bytes += rows.bytes();
  return bytes;
}

}  // namespace

PlacedRows::PlacedRows(const RowRequest& request, GpuSet& gpus)
    : first(request.first), width(request.width) {
  for (const TensorView& tensor : request.ids) {
    AppendAnyOf<std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::uint8_t, std::uint16_t,
                std::uint32_t, std::uint64_t>(request, tensor, gpus, ids);
  }
  for (const TensorView& rows : request.rows) gpus.Find(rows, 0);  // Refuses another GPU's.
  const RowRequest::Dealt& dealt = request.dealt;
  if (dealt.rows == 0 || ids.empty()) return;

  const Dealing dealing(dealt.rows);
  const std::size_t block = Dealing::kBlockRows * dealt.width;
  if (!dealt.is_window) {
    for (std::int64_t& id : ids) id = dealing.PlaceOfRow(id);
  } else if (dealt.by_row) {  // A row's number goes by the row's first element.
    ids.resize(std::exchange(width, 1));
    auto row = static_cast<std::int64_t>(std::exchange(first, 0));
    for (std::int64_t& id : ids)
      id = dealing.PlaceOfRow(row++) * static_cast<std::int64_t>(dealt.width);
  } else if (width < block) {
    first =
        (dealing.PlaceOfBlock(static_cast<std::int64_t>(first / block)) * block) + (first % block);
  } else {
    ids.resize(std::exchange(width, block) / block);
    auto next = static_cast<std::int64_t>(std::exchange(first, 0) / block);
    for (std::int64_t& id : ids) id = dealing.PlaceOfBlock(next++);
  }
}

std::size_t RowBlock::RowsOffset(std::size_t count) {
  return sizeof(RowBlock) + RoundUp(count * sizeof(std::int64_t), alignof(RowBlock));
}

void RowBlock::Write(std::byte* base, const RowTerms& terms, const Rows& rows) {
  new (base) RowBlock{terms, rows.first, rows.width, rows.ids.size()};
  std::ranges::copy(rows.ids, reinterpret_cast<std::int64_t*>(base + sizeof(RowBlock)));
}

Request RowStager::Describe(const RowRequest& request, std::size_t num_ids) {
  const TensorView block{.dtype = DType::kUInt8,
                         .shape = {static_cast<std::int64_t>(BlockBytes(request, num_ids))}};
  return {Request::Kind::kPushRows, {{request.key, block, {}, request.optimizer}}, {}};
}

Attachments RowStager::Stage(const RowRequest& request, const Rows& placed, Pool& pool,
                             GpuSet& gpus) {
  const std::size_t bytes = BlockBytes(request, placed.ids.size());
  auto staged = std::make_unique<StagedRows>();
  if (request.overwrites) {
    staged->buffer = std::make_shared<Buffer>(pool.Allocate(bytes, Purpose::kStaging));
  } else {
    // Batches vary a little, so a new block has room to spare. One far too large is let go.
    std::shared_ptr<Buffer>& kept = kept_[request.key];
    const bool fits = kept && kept->size() >= bytes && kept->size() / 8 <= bytes + (1U << 20U);
    if (!fits || kept.use_count() > 1) {
      kept.reset();
      kept = std::make_shared<Buffer>(pool.Allocate(bytes + (bytes / 8), Purpose::kStaging));
    }
    staged->buffer = kept;
  }

  const trace::Span span(trace::Kind::kCopy, {.bytes = bytes});
  std::byte* const base = staged->buffer->data();
  RowTerms terms{request.optimizer, {}, request.steps, request.stage == Stage::kReduce};
  if (request.overwrites) terms.overwrites = request.array;
  RowBlock::Write(base, terms, placed);
  std::byte* next = base + RowBlock::RowsOffset(placed.ids.size());
  for (const TensorView& rows : request.rows) {
    gpus.Read(rows, 0, std::exchange(next, next + rows.bytes()), rows.bytes());
  }
  Attachments attachments;
  attachments.push_back(std::move(staged));
  return attachments;
}

}  // namespace gradkv
