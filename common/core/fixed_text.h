#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <string_view>

namespace gradkv {

// Text that can lie in shared memory or cross a socket. What does not fit is cut off.
template <std::size_t kCapacity>
class FixedText {
 public:
  FixedText() = default;
  FixedText(std::string_view text) : size_(text.copy(bytes_.data(), kCapacity)) {}

  std::string_view view() const { return {bytes_.data(), std::min(size_, kCapacity)}; }

 private:
  std::array<char, kCapacity> bytes_ = {};
  std::size_t size_ = 0;
};

}  // namespace gradkv
