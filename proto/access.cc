#include "proto/access.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <fstream>

#include "common/core/error.h"
#include "common/core/text.h"
#include "proto/contract.h"

namespace gradkv::wire {
namespace {

constexpr std::size_t kMaxSecretBytes = std::size_t{1} << 20;

bool IsHostName(std::string_view host, bool bracketed) {
  const auto allowed = [bracketed](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_' ||
           (bracketed && (c == ':' || c == '%'));
  };
  return !host.empty() && host.size() <= 253 && std::ranges::all_of(host, allowed);
}

}  // namespace

Address Address::Parse(std::string_view text, std::string_view what) {
  const std::string_view whole = Trim(text);
  const std::size_t colon = whole.rfind(':');
  std::string_view host = whole.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  int port = -1;
  const char* const end = whole.data() + whole.size();
  if (colon == std::string_view::npos || !IsHostName(host, bracketed) ||
      std::from_chars(whole.data() + colon + 1, end, port).ptr != end || port < 0 || port > 65535) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} has {}. Write HOST:PORT, as in {} or [::1]:29600.", what,
                    Quote(text.substr(0, 300)), kDefaultAddress);
  }
  return {std::string(host), port};
}

std::string Address::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

bool Address::loopback() const {
  in_addr v4 = {};
  in6_addr v6 = {};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
  if (inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return Lower(host) == "localhost";
}

std::string ReadSecret(const std::string& path, std::string_view what) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxSecretBytes + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  text.resize(static_cast<std::size_t>(file.gcount()));
  if (!text.empty() && text.size() <= kMaxSecretBytes) return text;
  const std::string problem = !file.is_open() || file.bad() ? std::generic_category().message(errno)
                              : text.empty()                ? "it is empty"
                                                            : "it has over 1 MiB";
  throw MakeError(ErrorCode::kInvalidArgument, "{} names {}, which cannot be used: {}.", what,
                  Quote(path), problem);
}

std::chrono::duration<double> ParseKeepalive(std::string_view text, std::string_view what) {
  text = Trim(text);
  double seconds = 0;
  const char* const end = std::to_address(text.end());
  if (std::from_chars(std::to_address(text.begin()), end, seconds).ptr != end ||
      !(seconds >= 1 && seconds <= 1e6)) {
    throw MakeError(ErrorCode::kInvalidArgument, "{} is {}, but must be 1 to 1000000 seconds.",
                    what, Quote(text));
  }
  return std::chrono::duration<double>(seconds);
}

}  // namespace gradkv::wire
