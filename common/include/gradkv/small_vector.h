#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

namespace gradkv {

// A sequence that holds up to kInline elements without allocating. A call has several of them for
// each key, and with many small keys, heap blocks would cost more than the update.
//
// Unlike std::vector's, its elements may change address when it is moved.
template <typename T, std::size_t kInline>
class SmallVector {
 public:
  using value_type = T;
  using iterator = T*;
  using const_iterator = const T*;

  SmallVector() = default;
  SmallVector(std::size_t count, const T& item) {
    while (size_ < count) push_back(item);
  }
  template <std::input_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }
  SmallVector(std::initializer_list<T> items) : SmallVector(items.begin(), items.end()) {}
  SmallVector(const std::vector<T>& items) : SmallVector(items.begin(), items.end()) {}
  SmallVector(const SmallVector& other) : SmallVector(other.begin(), other.end()) {}
  SmallVector(SmallVector&& other) noexcept
      : inline_(std::move(other.inline_)),
        spilled_(std::move(other.spilled_)),
        size_(std::exchange(other.size_, 0)) {}
  ~SmallVector() = default;

  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) *this = SmallVector(other);
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    inline_ = std::move(other.inline_);
    spilled_ = std::move(other.spilled_);
    size_ = std::exchange(other.size_, 0);
    return *this;
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return spilled_ ? spilled_->data() : inline_.data(); }
  const T* data() const { return spilled_ ? spilled_->data() : inline_.data(); }
  T* begin() { return data(); }
  const T* begin() const { return data(); }
  T* end() { return data() + size_; }
  const T* end() const { return data() + size_; }
  T& operator[](std::size_t index) { return data()[index]; }
  const T& operator[](std::size_t index) const { return data()[index]; }
  T& front() { return data()[0]; }
  const T& front() const { return data()[0]; }
  T& back() { return data()[size_ - 1]; }
  const T& back() const { return data()[size_ - 1]; }

  void push_back(T item) {
    if (!spilled_ && size_ == kInline) {
      spilled_ = std::make_unique<std::vector<T>>(inline_.begin(), inline_.end());
    }
    if (spilled_) {
      spilled_->push_back(std::move(item));
    } else {
      inline_[size_] = std::move(item);
    }
    ++size_;
  }

  void clear() { *this = SmallVector(); }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  std::array<T, kInline> inline_ = {};
  std::unique_ptr<std::vector<T>> spilled_;  // If there is one, it holds all the elements.
  std::size_t size_ = 0;
};

}  // namespace gradkv
