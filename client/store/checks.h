// Checks of a call's tensors that hold for every backend. Each throws, or returns nothing.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "gradkv/store.h"

namespace gradkv {

// Names an argument in errors: `push of "w": the gradient ...`.
struct Argument {
  enum class Role : std::uint8_t { kValue, kGradient, kOut, kIds, kRows };

  std::string_view call;
  std::string_view key;
  Role role;
};

// One tensor for each device, all of this dtype and shape. `whose` names where those come from.
void CheckTensors(const Argument& argument, const Tensors& tensors, DType dtype, const Shape& shape,
                  std::string_view whose);

// The same, with the first tensor setting the dtype and shape.
void CheckAlike(const Argument& argument, const Tensors& tensors);

// The shape of the rows that these ids name in a key of this shape.
Shape ShapeOfRows(std::string_view call, std::string_view key, const Shape& shape,
                  const TensorView& ids);

// One tensor of `rows` for each of `ids`. It does not read the ids.
void CheckRows(const Argument& argument, const Tensors& ids, const Tensors& rows, DType dtype,
               const Shape& shape);

// An out may be exactly one of its own key's tensors, and may overlap nothing else.
void CheckOverlap(std::string_view call, std::span<const Entry> entries);

}  // namespace gradkv
