// Tensors' bytes on their way into and out of messages. Neither direction makes a copy.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/core/error.h"

namespace gradkv::wire {

using Bytes = std::span<const std::byte>;

template <typename... Args>
Error Malformed(fmt::format_string<Args...> format, Args&&... args) {
  return MakeError(ErrorCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

// Bytes to send. They must not change until they have arrived, and `owner` is held until gRPC has
// let go of them.
struct Piece {
  Bytes bytes;
  std::shared_ptr<const void> owner;

  static Piece Owning(std::string text) {
    auto held = std::make_shared<const std::string>(std::move(text));
    return {std::as_bytes(std::span(*held)), held};
  }
};

// Bytes that have arrived, in the runs in which the network gave them. It is read once, in order.
class Payload {
 public:
  Payload() = default;
  Payload(std::vector<Bytes> runs, std::shared_ptr<const void> owner)
      : runs_(std::move(runs)), owner_(std::move(owner)) {
    for (const Bytes run : runs_) left_ += run.size();
  }

  std::size_t left() const { return left_; }

  // Calls take(offset, run) for the next `size` bytes. Throws if there are fewer.
  template <typename Take>
  void Read(std::size_t size, const Take& take) {
    if (size > left_) throw Malformed("it ends {} bytes early", size - left_);
    left_ -= size;
    for (std::size_t offset = 0; offset < size;) {
      Bytes& run = runs_[next_];
      const std::size_t count = std::min(run.size(), size - offset);
      if (count > 0) take(offset, run.first(count));
      offset += count;
      run = run.subspan(count);
      if (run.empty()) ++next_;
    }
  }

  void CopyTo(void* to, std::size_t size) {
    Read(size, [to](std::size_t offset, Bytes run) {
      std::memcpy(static_cast<std::byte*>(to) + offset, run.data(), run.size());
    });
  }

  void AppendTo(std::string& text, std::size_t size) {
    Read(size, [&text](std::size_t /*offset*/, Bytes run) {
      text.append(reinterpret_cast<const char*>(run.data()), run.size());
    });
  }

  void ExpectEnd() const {
    if (left_ > 0) throw Malformed("its payload has {} bytes too many", left_);
  }

 private:
  std::vector<Bytes> runs_;
  std::shared_ptr<const void> owner_;
  std::size_t next_ = 0;
  std::size_t left_ = 0;
};

}  // namespace gradkv::wire
