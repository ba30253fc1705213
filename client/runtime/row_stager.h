#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "client/runtime/call_queue.h"
#include "client/runtime/gpu_set.h"
#include "common/engine/rows.h"

namespace gradkv {

// A request's rows as its key's owners have them. It throws for an id that is out of range.
struct PlacedRows {
  PlacedRows(const RowRequest& request, GpuSet& gpus);

  Rows rows() const { return {first, width, ids}; }

  std::size_t first;
  std::size_t width;
  std::vector<std::int64_t> ids;  // One device's after another's.
};

// One key's part of a pull. `out` has `bytes`, on the host.
struct RowRead {
  const RowRequest& request;
  Rows rows;
  std::size_t bytes;
  void* out;
};

// A copy of one push of rows, in one block that other workers can read: this, the ids, the rows.
struct alignas(64) RowBlock {
  RowTerms terms;
  std::size_t first = 0;
  std::size_t width = 0;
  std::size_t count = 0;

  static std::size_t RowsOffset(std::size_t count);

  // Writes all of a block but the rows.
  static void Write(std::byte* base, const RowTerms& terms, const Rows& rows);

  Rows rows() const {
    return {first, width, {reinterpret_cast<const std::int64_t*>(this + 1), count}};
  }
  const std::byte* data() const {
    return reinterpret_cast<const std::byte*>(this) + RowsOffset(count);
  }
};

// What an operation of kind kPushRows carries.
struct StagedRows final : Attachment {
  std::shared_ptr<Buffer> buffer;

  const RowBlock& block() const { return *reinterpret_cast<const RowBlock*>(buffer->data()); }
};

// Makes the copies. A key keeps its last block, so a steady step allocates nothing. Its owner
// locks.
class RowStager {
 public:
  // What the request will hold, as a Request that a CallQueue can weigh and order.
  static Request Describe(const RowRequest& request, std::size_t num_ids);

  Attachments Stage(const RowRequest& request, const Rows& placed, Pool& pool, GpuSet& gpus);

  void Clear() { kept_.clear(); }

 private:
  std::unordered_map<KeyId, std::shared_ptr<Buffer>> kept_;
};

}  // namespace gradkv
