#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/core/error.h"
#include "proto/access.h"

namespace gradkv {

// A server, as a worker knows it.
struct Endpoint {
  wire::Address address;
  std::size_t weight = 1;  // Of its share of the keys.

  // For one that runs inside a worker: the ranks of its host, of which that worker is the first.
  std::vector<int> ranks = {};
  std::optional<std::string> secret = {};  // Without one, the user's token and certificates.

  bool in_worker() const { return !ranks.empty(); }
};

inline constexpr const char* kHowToReachWorker =
    "Check any firewall between the hosts, or name an interface that they share in "
    "GRADKV_SOCKET_IFNAME. If only fixed ports may open, run gradkv-server and set GRADKV_SERVERS.";

// The error for a server that has said nothing at all. `how_long` is as in "in 30 s".
inline Error NoAnswerFrom(const Endpoint& server, std::string_view how_long) {
  if (server.in_worker()) {
    return MakeError(ErrorCode::kUnavailable,
                     "cannot reach rank {}'s server {}: it did not answer {}. {}",
                     server.ranks.front(), server.address.text(), how_long, kHowToReachWorker);
  }
  return MakeError(ErrorCode::kUnavailable,
                   "cannot reach server {}: it did not answer {}. Check that it runs and is not "
                   "frozen, its address, and any firewall.",
                   server.address.text(), how_long);
}

}  // namespace gradkv
