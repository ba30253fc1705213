// A whole array of a key travels as one long row. It is cut into windows, so that what is copied on
// the way stays bounded.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "common/engine/dealing.h"
#include "common/optim/optimizer.h"
#include "gradkv/backend.h"

namespace gradkv {

inline RowRequest::Dealt DealtArray(std::int64_t dealt_rows, const Shape& shape, Array array,
                                    const std::optional<Optimizer>& rule) {
  if (dealt_rows == 0) return {};
  return {dealt_rows, static_cast<std::size_t>(shape.back()), true,
          array == Array::kSquares && rule && IsRowWise(*rule)};
}

// Of a dealt key, it is whole blocks or lies inside one.
inline std::size_t WindowWidth(const RowRequest& window, std::size_t most) {
  const std::size_t block = Dealing::kBlockRows * window.dealt.width;
  if (block == 0 || window.dealt.by_row) return most;
  const std::size_t inside = window.first % block;
  return inside > 0 || most < block ? std::min(most, block - inside) : most - (most % block);
}

// Calls visit(window) with `whole` narrowed to each run of at most `most` elements. An empty array
// has one window too.
template <typename Visitor>
void ForEachWindow(const RowRequest& whole, std::size_t most, const Visitor& visit) {
  RowRequest window = whole;
  do {
    window.width = WindowWidth(window, std::min(most, whole.width - window.first));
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
