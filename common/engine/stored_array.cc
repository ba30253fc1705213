#include "common/engine/stored_array.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "common/optim/narrow_state.h"

namespace gradkv {

StateDType FormatOf(Array array, StateDType state) {
  return SlotOf(array) >= 0 && SlotOf(array) < kStateSlots ? state : StateDType::kFloat32;
}

std::size_t StoredArray::bytes() const {
  if (row_width != 0) return RowsStartingIn(origin, size, row_width) * sizeof(float);
  return narrow::ArrayBytes(FormatOf(array, state_dtype), size);
}

void StoredArray::Read(std::size_t begin, std::size_t count, float unwritten, void* to) const {
  if (data == nullptr) {
    std::fill_n(static_cast<float*>(to), count, unwritten);
    return;
  }
  for (std::size_t i = 0; row_width != 0 && i < count; ++i) {
    const float* const number =
        NumberOfRow(reinterpret_cast<const float*>(data), origin, begin + i, row_width);
    static_cast<float*>(to)[i] = number == nullptr ? 0 : *number;
  }
  if (row_width != 0) return;
  if (!is_narrow()) {
    std::memcpy(to, data + (begin * read_width()), count * read_width());
    return;
  }
  const auto* const halves = reinterpret_cast<const std::uint16_t*>(data);
  const std::size_t scales = narrow::Padded(size) / 2;
  for (std::size_t i = begin; i < begin + count; ++i) {
    const std::uint32_t bits =
        state_dtype == StateDType::kBFloat16
            ? std::uint32_t{halves[i]} << 16U
            : narrow::FromCode(std::to_integer<std::uint32_t>(data[i]),
                               halves[scales + (i / narrow::kBlock)], SlotOf(array));
    std::memcpy(static_cast<std::byte*>(to) + ((i - begin) * sizeof(bits)), &bits, sizeof(bits));
  }
}

}  // namespace gradkv
