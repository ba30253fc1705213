#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "proto/contract.h"

namespace gradkv {

// Sizes a link's messages to its speed. Large ones cost less CPU, which limits a fast link. But a
// server sees none of a message until it has all, so on a slow link they delay the results.
class MessageSizer {
 public:
  using Clock = std::chrono::steady_clock;

  // The link has been idle, and now has a backlog.
  void Restart(Clock::time_point now = Clock::now()) {
    since_ = now;
    sent_ = 0;
  }

  void Count(std::size_t bytes) { sent_ += bytes; }

  // The most payload for the next message.
  std::size_t Next(Clock::time_point now = Clock::now()) {
    if (sent_ >= kMeasureFrom && now > since_) {
      const double bytes = static_cast<double>(sent_) * (kMessageTime / (now - since_));
      size_ = static_cast<std::size_t>(std::clamp<double>(bytes, kSmallest, kLargest));
    }
    return size_;
  }

  // What the kernel may hold back. On a slow link it is little, so that the order of service
  // holds; on a fast one that would cost a wake-up for every few packets.
  int unsent_bytes() const { return size_ < kLargest / 4 ? 32 << 10 : 4 << 20; }

 private:
  static constexpr std::chrono::duration<double, std::milli> kMessageTime{4};
  // Buffers swallow less than this at once.
  static constexpr std::size_t kMeasureFrom = std::size_t{4} << 20;
  static constexpr std::size_t kSmallest = wire::kChunkBytes / 2;  // A chunk in 16 bits.
  static constexpr std::size_t kLargest = wire::kMaxPayloadBytes;

  Clock::time_point since_;
  std::size_t sent_ = 0;
  std::size_t size_ = wire::kChunkBytes;
};

}  // namespace gradkv
