#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gradkv::server {

using Clock = std::chrono::steady_clock;

// Something that a rank has begun, and that needs other ranks.
struct Wait {
  std::string what;  // `round 7 of "w"`, "barrier" or "join".
  int waiter = 0;
  std::vector<int> missing;
  Clock::time_point since;

  std::optional<std::uint32_t> key = {};
  std::uint64_t number = 0;  // The waiter's round of that key; without one, the gather's number.
  bool rows = false;
};

}  // namespace gradkv::server
