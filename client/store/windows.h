// A whole array of a key travels as one long row. It is cut into windows, so that what is copied on
// the way stays bounded.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "gradkv/backend.h"

namespace gradkv {

// Calls visit(window) with `whole` narrowed to each run of at most `most` elements. An empty array
// has one window too.
template <typename Visitor>
void ForEachWindow(const RowRequest& whole, std::size_t most, const Visitor& visit) {
  RowRequest window = whole;
  do {
    window.width = std::min(most, whole.width - window.first);
    visit(window);
    window.first += window.width;
    window.steps.reset();  // These two visit the whole key.
    window.restores = false;
  } while (window.first < whole.width);
}

// Gives a window its elements, which begin at `elements.data`.
inline void PointAt(RowRequest& window, TensorView elements) {
  static constexpr std::int64_t kOnlyRow = 0;
  elements.shape = {static_cast<std::int64_t>(window.width)};
  window.ids = View(&kOnlyRow, {});
  window.rows = std::move(elements);
}

}  // namespace gradkv
