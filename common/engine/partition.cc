#include "common/engine/partition.h"

#include <algorithm>
#include <numeric>

namespace gradkv {

std::vector<Slice> Partition::Place(std::size_t elements, std::size_t element_bytes,
                                    std::size_t row_width) {
  const std::size_t unit = kUnitElements * std::max<std::size_t>(row_width, 1);
  const std::size_t owners = bytes_.size();
  std::vector<std::size_t> sizes(owners);
  const auto load = [&](std::size_t owner) { return Load(owner, sizes[owner] * element_bytes); };
  std::vector<std::size_t> lightest_first(owners);
  std::iota(lightest_first.begin(), lightest_first.end(), 0);
  if (elements * element_bytes < kWholeBelowBytes || elements < unit) {
    const std::size_t lightest = std::ranges::min(lightest_first, {}, load);
    bytes_[lightest] += elements * element_bytes;
    return {{static_cast<int>(lightest), 0, elements}};
  }

  const std::size_t units = elements / unit;
  const std::size_t total_weight = std::reduce(weights_.begin(), weights_.end());
  std::size_t odd_units = units;
  for (std::size_t owner = 0; owner < owners; ++owner) {
    sizes[owner] = units * weights_[owner] / total_weight * unit;
    odd_units -= sizes[owner] / unit;
  }
  std::ranges::stable_sort(lightest_first, {}, load);
  for (std::size_t i = 0; i < odd_units; ++i) sizes[lightest_first[i]] += unit;

  // Only the last slice can end off a unit's edge. Its owner hands on a unit when those odd
  // elements, key after key, have added up to one.
  std::size_t last = owners - 1;
  while (sizes[last] == 0) --last;
  sizes[last] += elements % unit;
  const std::size_t lightest =
      std::ranges::min(std::span(lightest_first), {},
                       [&](std::size_t owner) { return owner <= last ? load(owner) : load(last); });
  if (lightest < last && load(last) > Load(lightest, (sizes[lightest] + unit) * element_bytes)) {
    sizes[last] -= unit;
    sizes[lightest] += unit;
  }

  std::vector<Slice> slices;
  std::size_t begin = 0;
  for (std::size_t owner = 0; owner < owners; ++owner) {
    if (sizes[owner] == 0) continue;
    slices.push_back({static_cast<int>(owner), begin, sizes[owner]});
    bytes_[owner] += sizes[owner] * element_bytes;
    begin += sizes[owner];
  }
  return slices;
}

}  // namespace gradkv
