#include "common/device/launcher.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "common/core/tensor.h"

namespace gradkv {
namespace {

bool AllowsVectors(const void* data, std::size_t element_bytes) {
  return reinterpret_cast<std::uintptr_t>(data) % (4 * element_bytes) == 0;
}

Lane TwoByteLane(DType dtype) {
  if (dtype == DType::kFloat16) return Lane::kFloat16;
  return dtype == DType::kBFloat16 ? Lane::kBFloat16 : Lane::kBits16;
}

// The widest lane that divides all of these.
Lane WidestLane(const void* to, const void* from, std::size_t bytes) {
  const std::uintptr_t bits =
      reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | bytes;
  if (bits % 4 == 0) return Lane::kBits32;
  return bits % 2 == 0 ? Lane::kBits16 : Lane::kBits8;
}

// In one launch. A shard's tasks come in the order of their elements.
bool MayFollow(const UpdateTask& last, const UpdateTask& next) {
  if (!IsNarrow(last) || !IsNarrow(next)) return IsNarrow(last) == IsNarrow(next);
  return !std::ranges::equal(last.state, next.state) ||
         narrow::Padded(last.state_begin + last.size) <= next.state_begin;
}

}  // namespace

Wire WireOf(DType dtype) {
  if (IsTrainable(dtype)) return Wire::kFloat32;
  if (dtype == DType::kFloat64) return Wire::kFloat64;
  if (DTypeSize(dtype) == 1) return Wire::kUInt8;
  return DTypeSize(dtype) == 8 ? Wire::kUInt64 : Wire::kUInt32;
}

template <typename Table, typename Task>
void Launcher::Add(Table& table, const Task& task, std::size_t lead) {
  if (task.size == 0) return;
  constexpr std::size_t kMostBlocks = std::numeric_limits<std::int32_t>::max();
  const std::size_t blocks = CeilDiv(lead + task.size, kTileElements);
  if (table.count == Table::kCapacity || table.blocks + blocks > kMostBlocks) Flush();
  table.first_block[table.count] = table.blocks;
  table.tasks[table.count++] = task;
  table.blocks += static_cast<std::uint32_t>(blocks);
}

void Launcher::AddUpdate(const Pass& pass, std::size_t begin, std::size_t size,
                         const void* gradient, void* out) {
  const std::size_t width = DTypeSize(pass.dtype);
  const Pass part = PartOf(pass, begin, size);
  UpdateTask task = {.gradient = gradient,
                     .weights = part.weights,
                     .value = part.value,
                     .out = out,
                     .master = part.master,
                     .state = {part.state[0], part.state[1], part.state[2]},
                     .state_begin = part.state_begin,
                     .state_size = part.state_size,
                     .origin = static_cast<std::uint32_t>(part.origin),
                     .step = pass.step,
                     .dtype = pass.dtype,
                     .gradient_dtype = pass.gradient_dtype,
                     .aligned = false,
                     .size = size};
  for (void*& array : task.state) {
    if (array != nullptr && !IsNarrow(task)) array = static_cast<float*>(array) + part.state_begin;
  }
  // The shard's own arrays start alike, so the value speaks for the state.
  task.aligned = AllowsVectors(gradient, DTypeSize(pass.gradient_dtype)) &&
                 AllowsVectors(task.weights, width) && AllowsVectors(task.value, width) &&
                 AllowsVectors(out, width);
  if (updates_->count > 0 && !MayFollow(updates_->tasks[updates_->count - 1], task)) Flush();
  Add(*updates_, task, LeadOf(task));
}

void Launcher::AddMove(MoveTask task) {
  task.aligned = AllowsVectors(task.from, LaneSize(task.from_lane)) &&
                 AllowsVectors(task.to, LaneSize(task.to_lane));
  Add(*moves_, task);
}

void Launcher::AddCopy(void* to, const void* from, std::size_t bytes,
                       const std::uint64_t* unless_equal) {
  if (to == from) return;
  const Lane lane = WidestLane(to, from, bytes);
  AddMove({from, to, bytes / LaneSize(lane), from == nullptr ? Lane::kZero : lane, lane, false,
           unless_equal});
}

void Launcher::AddToWire(void* to, const void* from, std::size_t size, DType dtype) {
  if (from == nullptr || DTypeSize(dtype) != 2) {
    return AddCopy(to, from, size * WireSize(WireOf(dtype)));
  }
  AddMove({from, to, size, TwoByteLane(dtype), Lane::kBits32, false});
}

void Launcher::AddFromWire(void* to, const void* from, std::size_t size, DType dtype) {
  if (DTypeSize(dtype) != 2) return AddCopy(to, from, size * DTypeSize(dtype));
  AddMove({from, to, size, Lane::kBits32, TwoByteLane(dtype), false});
}

void Launcher::AddNorms(Norms* total, const void* values, std::size_t size, DType dtype) {
  const Lane lane = dtype == DType::kFloat32 ? Lane::kBits32 : TwoByteLane(dtype);
  const bool aligned = AllowsVectors(values, LaneSize(lane));
  Add(*moves_, MoveTask{values, total, size, lane, Lane::kNorms, aligned});
}

void Launcher::AddDigest(std::uint64_t* total, const void* data, std::size_t bytes) {
  const Lane lane = WidestLane(data, data, bytes) == Lane::kBits32 ? Lane::kBits32 : Lane::kBits8;
  Add(*moves_, MoveTask{data, total, bytes / LaneSize(lane), lane, Lane::kDigest, false});
}

void Launcher::Flush() {
  const auto flush = [this](auto& table) {
    if (table.count > 0) stream_->Launch(table);
    table.count = table.blocks = 0;
  };
  flush(*updates_);
  flush(*moves_);
}

}  // namespace gradkv
