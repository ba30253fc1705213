// Reading one of a shard's arrays. Narrow state is read as float32.
#pragma once

#include <cstddef>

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

struct StoredArray {
  const std::byte* data;  // Null for state that was never written.
  Array array;
  DType key_dtype;
  StateDType state_dtype = StateDType::kFloat32;
  std::size_t size = 0;  // Of the shard. Only 8-bit state needs it.

  bool is_narrow() const { return FormatOf(array, state_dtype) != StateDType::kFloat32; }
  std::size_t read_width() const { return DTypeSize(DTypeOf(array, key_dtype)); }

  // From host memory.
  void Read(std::size_t begin, std::size_t count, float unwritten, void* to) const;
};

}  // namespace gradkv
