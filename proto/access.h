// Addresses, secrets and keepalive, as both ends take them from their users.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace gradkv::wire {

struct Address {
  std::string host;  // Without an IPv6 address's brackets.
  int port = 0;

  // "host:port" or "[::1]:port". Throws kInvalidArgument; `what` names the text in the error.
  static Address Parse(std::string_view text, std::string_view what);

  std::string text() const;
  bool loopback() const;  // By its spelling alone, so that no name lookup can widen it.
};

// Throws kInvalidArgument if the file cannot be read, is empty, or has over 1 MiB.
std::string ReadSecret(const std::string& path, std::string_view what);

// Throws kInvalidArgument unless `text` is 1 to 1,000,000 seconds.
std::chrono::duration<double> ParseKeepalive(std::string_view text, std::string_view what);

}  // namespace gradkv::wire
