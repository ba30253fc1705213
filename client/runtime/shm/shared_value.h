// One copy of a key's value for all the workers of a host.
//
// Owners write it through a shared mapping. Each worker's program has a *view*, which is a private
// mapping of the same pages: it follows the owners until the program writes to a page, which the
// kernel then copies. /proc/self/pagemap lists those copies, so edits are found without a read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/core/file_descriptor.h"
#include "common/kernels/cpu/batch.h"

namespace gradkv {

// Both mappings of a part of the heap's file. They outlast the heap.
struct ValueMappings {
  ValueMappings(const FileDescriptor& file, std::size_t offset, std::size_t size);
  ValueMappings(const ValueMappings&) = delete;
  ValueMappings& operator=(const ValueMappings&) = delete;
  ~ValueMappings();

  std::size_t bytes;
  std::byte* shared;
  std::byte* view = nullptr;
};

// Thread-safe. A fork makes all of its pages private first, so that the child keeps what it sees.
class SharedValue : public std::enable_shared_from_this<SharedValue> {
 public:
  // False in a sandbox that does not say which pages are private.
  static bool Supported();

  // It has whole pages, from `offset` on.
  SharedValue(std::shared_ptr<ValueMappings> mappings, std::size_t offset, std::size_t bytes);
  SharedValue(const SharedValue&) = delete;
  SharedValue& operator=(const SharedValue&) = delete;
  ~SharedValue();

  std::byte* shared() const { return mappings_->shared + offset_; }
  std::byte* view() const { return mappings_->view + offset_; }

  // Keeps the view mapped for the program. Call it once.
  std::shared_ptr<void> Lend();

  // Finds the private pages, and gives up those of a view that equals the shared value. No owner
  // may be writing that.
  static void Scan(std::span<SharedValue* const> values);

  // As of the last Scan: the view differs from the shared value.
  bool edited() const { return edited_; }

  // The view keeps its contents, whatever the owners write.
  void Detach();

  // Once the owners have written: adds the copies that bring the private pages up to date.
  void Refresh(CpuBatch& batch) const;

 private:
  struct Run {
    std::size_t offset;
    std::size_t bytes;
  };
  struct Registry;

  void TakeEntries(std::span<const std::uint64_t> entries);
  void MakePrivate();
  void Compare();

  const std::shared_ptr<ValueMappings> mappings_;
  const std::size_t offset_;
  const std::size_t bytes_;
  bool lent_ = false;
  bool edited_ = false;
  std::vector<Run> private_;
  long faults_ = -1;  // The process's page faults before the last look at the pages.
  int idle_scans_ = 0;
  int idle_limit_ = 0;
};

}  // namespace gradkv
