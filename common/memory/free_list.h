#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace gradkv {

// The unused ranges of an address space: best fit, with neighbours joined. It keeps its records
// outside that space, which other processes write to. Its owner does the locking.
class FreeList {
 public:
  struct Range {
    std::uint64_t begin;
    std::uint64_t end;
  };

  std::optional<std::uint64_t> Take(std::size_t size);

  // Returns the whole free range that now holds these addresses.
  Range Give(std::uint64_t begin, std::size_t size);

 private:
  void Insert(Range range);
  void Erase(Range range);

  std::map<std::uint64_t, std::uint64_t> end_by_begin_;
  std::set<std::pair<std::size_t, std::uint64_t>> by_size_;
};

}  // namespace gradkv
