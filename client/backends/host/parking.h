#pragma once

#include <cstddef>
#include <optional>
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

  void Park(KeyId key, Item item) {
    if (key >= places_.size()) places_.resize(key + 1, kAbsent);
    places_[key] = parked_.size();
    parked_.emplace_back(key, std::move(item));
  }

  // Appends the items that are worth another look. Call it before looking at any.
  void Release(std::vector<Item>& into) {
    const std::optional<std::vector<KeyId>> news = group_.TakeNews();
    if (!news) {
      for (auto& [key, item] : parked_) {
        places_[key] = kAbsent;
        into.push_back(std::move(item));
      }
      parked_.clear();
      return;
    }
    for (const KeyId key : *news) {
      if (key >= places_.size() || places_[key] == kAbsent) continue;
      const std::size_t place = places_[key];
      std::swap(parked_[place], parked_.back());
      places_[parked_[place].first] = place;
      places_[key] = kAbsent;
      into.push_back(std::move(parked_.back().second));
      parked_.pop_back();
    }
  }

 private:
  static constexpr std::size_t kAbsent = -1;

  // Not a hash table, which would allocate for each item and lose their order.
  Group& group_;
  std::vector<std::pair<KeyId, Item>> parked_;
  std::vector<std::size_t> places_;  // In `parked_`, by key.
};

}  // namespace gradkv
