#include "client/store/checks.h"

#include <algorithm>
#include <string>
#include <tuple>
#include <vector>

#include "common/core/error.h"
#include "common/core/limits.h"
#include "common/core/tensor.h"

namespace gradkv {
namespace {

using Role = Argument::Role;

std::string_view RoleName(Role role) {
  if (role == Role::kValue) return "the value";
  if (role == Role::kIds) return "row_ids";
  if (role == Role::kRows) return "rows";
  return role == Role::kGradient ? "the gradient" : "out";
}

Error Refusal(const Argument& argument, std::string_view problem,
              ErrorCode code = ErrorCode::kInvalidArgument) {
  return MakeError(code, "{} of {}: {} {}", argument.call, Quote(argument.key),
                   RoleName(argument.role), problem);
}

struct Extent {
  std::uintptr_t begin;
  std::uintptr_t end;
  bool read_only;
  const Entry* entry;
};

}  // namespace

void CheckTensors(const Argument& argument, const Tensors& tensors, DType dtype, const Shape& shape,
                  std::string_view whose) {
  if (tensors.empty())
    throw Refusal(argument, "is missing. Pass a tensor, or one for each device.");
  if (tensors.size() > kMaxDevices) {
    throw Refusal(argument,
                  fmt::format("is a list of {} tensors, and the limit is {} devices to a worker.",
                              tensors.size(), kMaxDevices),
                  ErrorCode::kResourceExhausted);
  }
  for (const TensorView& tensor : tensors) {
    if (tensor.dtype != dtype || tensor.shape != shape) {
      const std::string fix = tensor.shape == shape
                                  ? fmt::format("Use a {} tensor", DTypeName(dtype))
                                  : "Use a tensor of that shape";
      throw Refusal(argument,
                    fmt::format("is {} but {} {}. {}.", Describe(tensor.dtype, tensor.shape), whose,
                                Describe(dtype, shape), fix));
    }
    if (argument.role == Role::kOut && tensor.read_only) {
      throw Refusal(argument, "is read-only. Pass a writable tensor.");
    }
    if (tensor.size() == 0) continue;
    if (tensor.data == nullptr) throw Refusal(argument, "has no memory. Pass an allocated tensor.");
    if (IsSummable(dtype) &&
        reinterpret_cast<std::uintptr_t>(tensor.data) % DTypeSize(dtype) != 0) {
      throw Refusal(argument, "is not aligned to the size of its elements. Pass a copy of it.");
    }
  }
}

void CheckAlike(const Argument& argument, const Tensors& tensors) {
  const TensorView first = tensors.empty() ? TensorView() : tensors.front();
  CheckShape(first.dtype, first.shape);
  CheckTensors(argument, tensors, first.dtype, first.shape, "the first device's is");
}

Shape ShapeOfRows(std::string_view call, std::string_view key, const Shape& shape,
                  const TensorView& ids) {
  if (shape.empty()) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} of {}: the key is a scalar, which has no rows. Use push and pull.", call,
                    Quote(key));
  }
  const Argument argument{call, key, Role::kIds};
  CheckAlike(argument, ids);
  if (ids.size() > 0 && !IsInteger(ids.dtype)) {  // NumPy's empty list is float64.
    throw Refusal(argument, fmt::format("holds {}. Pass integers.", DTypeName(ids.dtype)));
  }
  Shape rows = ids.shape;
  for (const std::int64_t extent : std::span(shape).subspan(1)) rows.push_back(extent);
  return rows;
}

void CheckRows(const Argument& argument, const Tensors& ids, const Tensors& rows, DType dtype,
               const Shape& shape) {
  if (ids.empty() || ids.size() != rows.size() || ids.size() > kMaxDevices) {
    throw Refusal(argument, fmt::format("and row_ids have {} and {} tensors. Pass one of each, or "
                                        "one of each for every device, up to {}.",
                                        rows.size(), ids.size(), kMaxDevices));
  }
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const Shape wanted = ShapeOfRows(argument.call, argument.key, shape, ids[i]);
    if (ids[i].size() == 0 && rows[i].size() == 0) continue;
    CheckTensors(argument, rows[i], dtype, wanted, "those ids name");
  }
}

// Sweeps the extents by address, so the cost is a sort's and not that of comparing every pair.
void CheckOverlap(std::string_view call, std::span<const Entry> entries) {
  std::vector<Extent> extents;
  extents.reserve(2 * entries.size());
  const auto place = [](const Extent& e) { return std::tie(e.begin, e.end, e.read_only); };
  for (const bool values : {false, true}) {  // Each kind alone is often in order already.
    const auto before = std::ssize(extents);
    for (const Entry& entry : entries) {
      for (const TensorView& tensor : values ? entry.value : entry.out) {
        const auto begin = reinterpret_cast<std::uintptr_t>(tensor.data);
        const std::size_t bytes = tensor.bytes();
        if (bytes > 0) extents.push_back({begin, begin + bytes, values, &entry});
      }
    }
    const auto added = std::span(extents).subspan(before);
    if (!std::ranges::is_sorted(added, {}, place)) std::ranges::sort(added, {}, place);
    std::ranges::inplace_merge(extents, extents.begin() + before, {}, place);
  }

  const Extent* furthest = nullptr;
  const Extent* furthest_out = nullptr;
  for (const Extent& extent : extents) {
    const Extent* const other = extent.read_only ? furthest_out : furthest;
    if (other != nullptr && extent.begin < other->end &&
        (extent.entry != other->entry || extent.begin != other->begin)) {
      const auto [out, second] =
          extent.read_only ? std::pair(other, &extent) : std::pair(&extent, other);
      throw MakeError(ErrorCode::kInvalidArgument,
                      "{} of {}: out overlaps {} of {}. Give each out its own memory; it may be "
                      "exactly its key's own value.",
                      call, Quote(out->entry->key.name()),
                      second->read_only ? "the value" : "an out", Quote(second->entry->key.name()));
    }
    if (furthest == nullptr || extent.end > furthest->end) furthest = &extent;
    if (!extent.read_only) furthest_out = &extent;
  }
}

}  // namespace gradkv
