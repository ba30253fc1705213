#include "common/memory/free_list.h"

#include <iterator>

namespace gradkv {

std::optional<std::uint64_t> FreeList::Take(std::size_t size) {
  const auto fit = by_size_.lower_bound({size, 0});
  if (fit == by_size_.end()) return std::nullopt;
  const Range range = {fit->second, fit->second + fit->first};
  Erase(range);
  if (range.begin + size < range.end) Insert({range.begin + size, range.end});
  return range.begin;
}

FreeList::Range FreeList::Give(std::uint64_t begin, std::size_t size) {
  Range range = {begin, begin + size};
  if (const auto next = end_by_begin_.find(range.end); next != end_by_begin_.end()) {
    range.end = next->second;
    Erase({next->first, next->second});
  }
  if (const auto next = end_by_begin_.lower_bound(begin); next != end_by_begin_.begin()) {
    if (const auto previous = std::prev(next); previous->second == begin) {
      range.begin = previous->first;
      Erase({previous->first, previous->second});
    }
  }
  Insert(range);
  return range;
}

void FreeList::Insert(Range range) {
  end_by_begin_.emplace(range.begin, range.end);
  by_size_.emplace(range.end - range.begin, range.begin);
}

void FreeList::Erase(Range range) {
  end_by_begin_.erase(range.begin);
  by_size_.erase({range.end - range.begin, range.begin});
}

}  // namespace gradkv
