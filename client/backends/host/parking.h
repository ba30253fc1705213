#pragma once

#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "client/backends/host/group.h"

namespace gradkv {

// Holds work that waits for other workers, one item to a key, until the group has news of that
// key. Looking at every item at every ring would cost the square of their number.
template <typename Item>
class Parking {
 public:
  explicit Parking(Group& group) : group_(group) {}

  void Park(KeyId key, Item item) { parked_.emplace(key, std::move(item)); }

  // Appends the items that are worth another look. Call it before looking at any.
  void Release(std::vector<Item>& into) {
    const std::optional<std::vector<KeyId>> news = group_.TakeNews();
    if (!news) {
      for (auto& [key, item] : std::exchange(parked_, {})) into.push_back(std::move(item));
      return;
    }
    for (const KeyId key : *news) {
      if (auto node = parked_.extract(key)) into.push_back(std::move(node.mapped()));
    }
  }

 private:
  Group& group_;
  std::unordered_map<KeyId, Item> parked_;
};

}  // namespace gradkv
