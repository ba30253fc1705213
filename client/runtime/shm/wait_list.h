#pragma once

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "client/runtime/shm/shm_coordinator.h"

namespace gradkv {

// Holds work that waits for other workers, one item to a key, until a worker notifies it of that
// key. Looking at every item at every wakeup would cost the square of their number.
template <typename Item>
class WaitList {
 public:
  explicit WaitList(ShmCoordinator& group) : group_(group) {}

  void Add(KeyId key, Item item) {
    if (key >= places_.size()) places_.resize(key + 1, kAbsent);
    places_[key] = waiting_.size();
    waiting_.emplace_back(key, std::move(item));
  }

  // Appends the items that are worth another look. Call it before looking at any.
  void Release(std::vector<Item>& into) {
    const std::optional<std::vector<KeyId>> notified_keys = group_.TakeNotifiedKeys();
    if (!notified_keys) {
      for (auto& [key, item] : waiting_) {
        places_[key] = kAbsent;
        into.push_back(std::move(item));
      }
      waiting_.clear();
      return;
    }
    for (const KeyId key : *notified_keys) {
      if (key >= places_.size() || places_[key] == kAbsent) continue;
      const std::size_t place = places_[key];
      std::swap(waiting_[place], waiting_.back());
      places_[waiting_[place].first] = place;
      places_[key] = kAbsent;
      into.push_back(std::move(waiting_.back().second));
      waiting_.pop_back();
    }
  }

 private:
  static constexpr std::size_t kAbsent = -1;

  // Not a hash table, which would allocate for each item and lose their order.
  ShmCoordinator& group_;
  std::vector<std::pair<KeyId, Item>> waiting_;
  std::vector<std::size_t> places_;  // In `waiting_`, by key.
};

}  // namespace gradkv
