#pragma once

#include <cstddef>
#include <memory>

#include "common/device/device.h"
#include "common/kernels/pass.h"

namespace gradkv {

// Gathers tasks into as few launches as their tables allow. The updates run in any order, and
// then the moves do.
class Launcher {
 public:
  // Flush before turning to another stream. See Launch for `cancelled`.
  void Target(Stream& stream, const std::uint32_t* cancelled = nullptr) {
    stream_ = &stream;
    updates_->cancelled = moves_->cancelled = cancelled;
  }

  // Elements [begin, begin + size) of the pass's shard. `gradient` and `out`, which may be null,
  // point to the first of those and stand in for the pass's own.
  void AddUpdate(const Pass& pass, std::size_t begin, std::size_t size, const void* gradient,
                 void* out);

  // With no `from` it writes zeros. See MoveTask for `unless_equal`.
  void AddCopy(void* to, const void* from, std::size_t bytes,
               const std::uint64_t* unless_equal = nullptr);

  // From `dtype` to WireOf(dtype). With no `from` it writes zeros.
  void AddToWire(void* to, const void* from, std::size_t size, DType dtype);

  // The reverse.
  void AddFromWire(void* to, const void* from, std::size_t size, DType dtype);

  // Both add to what `total` holds. Equal bytes give equal digests, if aligned alike.
  void AddNorms(Norms* total, const void* values, std::size_t size, DType dtype);
  void AddDigest(std::uint64_t* total, const void* data, std::size_t bytes);

  void Flush();

 private:
  void AddMove(MoveTask task);

  template <typename Table, typename Task>
  void Add(Table& table, const Task& task, std::size_t lead = 0);

  Stream* stream_ = nullptr;
  std::unique_ptr<UpdateLaunch> updates_ = std::make_unique<UpdateLaunch>();
  std::unique_ptr<MoveLaunch> moves_ = std::make_unique<MoveLaunch>();
};

// NCCL rounds a 16-bit float after every addition, and has no 16-bit integers, so both widen.
Wire WireOf(DType dtype);

}  // namespace gradkv
