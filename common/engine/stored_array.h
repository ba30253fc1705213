// Reading one of a shard's arrays. Narrow state is read as float32.
#pragma once

#include <cstddef>

#include "common/core/tensor.h"
#include "gradkv/experimental.h"
#include "gradkv/optimizer.h"
#include "gradkv/tensor.h"

namespace gradkv {

inline DType DTypeOf(Array array, DType key) {
  return array == Array::kValue ? key : DType::kFloat32;
}

inline int SlotOf(Array state) { return static_cast<int>(state) - 1; }

// kFloat32 unless it is one of the slots of state.
StateDType FormatOf(Array array, StateDType state);

// State that goes by the row is with the shard that has the row's first element.
inline std::size_t RowsStartingIn(std::size_t origin, std::size_t size, std::size_t row_width) {
  return CeilDiv(origin + size, row_width) - CeilDiv(origin, row_width);
}

// Null unless a row starts at that element of the shard.
template <typename Float>
Float* NumberOfRow(Float* numbers, std::size_t origin, std::size_t element, std::size_t row_width) {
  return (origin + element) % row_width == 0 ? numbers + RowsStartingIn(origin, element, row_width)
                                             : nullptr;
}

struct StoredArray {
  const std::byte* data;  // Null for state that was never written.
  Array array;
  DType key_dtype;
  StateDType state_dtype = StateDType::kFloat32;
  std::size_t size = 0;  // Of the shard. Only 8-bit state needs it.
  std::size_t origin = 0;
  std::size_t row_width = 0;  // If it has one number for each row, at the row's first element.

  bool is_narrow() const { return FormatOf(array, state_dtype) != StateDType::kFloat32; }
  bool is_plain() const { return !is_narrow() && row_width == 0; }
  std::size_t read_width() const { return DTypeSize(DTypeOf(array, key_dtype)); }

  std::size_t bytes() const;  // Of state.

  // From host memory.
  void Read(std::size_t begin, std::size_t count, float unwritten, void* to) const;
};

}  // namespace gradkv
