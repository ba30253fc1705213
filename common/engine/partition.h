#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "common/optim/narrow_state.h"

namespace gradkv {

// The elements [begin, begin + size) of a key, and who keeps them.
struct Slice {
  int owner = 0;
  std::size_t begin = 0;
  std::size_t size = 0;

  std::size_t end() const { return begin + size; }
  bool operator==(const Slice&) const = default;
};

// Decides who owns what. It depends only on the sizes and their order, so every worker works out
// the same plan without a word to the others.
//
// A small key goes whole to the owner with the fewest bytes. A larger one is cut into units that
// are dealt out evenly, the odd ones to the owners with the fewest bytes. So owners never differ
// by more than one small key, whatever the sizes. With weights, that holds for each owner's bytes
// over its weight.
class Partition {
 public:
  static constexpr std::size_t kWholeBelowBytes = std::size_t{64} << 10;
  // No two owners write to one block of state, or to one cache line.
  static constexpr std::size_t kUnitElements = narrow::kBlock;

  explicit Partition(int owners) : Partition(std::vector<std::size_t>(owners, 1)) {}
  explicit Partition(std::vector<std::size_t> weights)
      : weights_(std::move(weights)), bytes_(weights_.size()) {}

  // Places the next key. Its slices tile it in the order of their owners, one to an owner at most.
  // With a `row_width` they are whole rows.
  std::vector<Slice> Place(std::size_t elements, std::size_t element_bytes,
                           std::size_t row_width = 0);

  std::span<const std::size_t> bytes_by_owner() const { return bytes_; }

 private:
  double Load(std::size_t owner, std::size_t more_bytes) const {
    return static_cast<double>(bytes_[owner] + more_bytes) / static_cast<double>(weights_[owner]);
  }

  std::vector<std::size_t> weights_;
  std::vector<std::size_t> bytes_;
};

}  // namespace gradkv
