#include "client/hosts/interface.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <spdlog/fmt/ranges.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <vector>

#include "common/core/error.h"
#include "common/core/file_descriptor.h"
#include "common/core/text.h"

namespace gradkv {
namespace {

std::string Numeric(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host = {};
  getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
              host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

}  // namespace

// Connecting a datagram socket picks the route, and sends nothing.
std::string AddressToward(const std::string& host) {
  const auto refuse = [&host](std::string_view cause) {
    return MakeError(
        ErrorCode::kUnavailable,
        "cannot reach rank 0's host {}: {}. Set MASTER_ADDR to an address of that host "
        "which this one can reach.",
        Quote(host), cause);
  };
  addrinfo hints = {};
  hints.ai_socktype = SOCK_DGRAM;
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host.c_str(), "9", &hints, &found)) {
    throw refuse(gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  int cause = 0;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    const FileDescriptor probe = FileDescriptor::Open(
        [each] { return socket(each->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
    sockaddr_storage storage = {};
    auto* const own = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof(storage);
    if (connect(probe.get(), each->ai_addr, each->ai_addrlen) == 0 &&
        getsockname(probe.get(), own, &size) == 0) {
      return Numeric(own);
    }
    cause = errno;
  }
  throw refuse(std::generic_category().message(cause));
}

std::optional<std::string> AddressOfNamedInterface() {
  const std::optional<std::string> wanted = GetEnv("GRADKV_SOCKET_IFNAME");
  if (!wanted) return std::nullopt;
  ifaddrs* found = nullptr;
  if (getifaddrs(&found) != 0) throw SystemError("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(found, freeifaddrs);
  std::map<std::string, std::string> by_name;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = found; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != family) continue;
      const std::string address = Numeric(each->ifa_addr);
      if (!address.starts_with("fe80:")) by_name.emplace(each->ifa_name, address);
    }
  }
  for (const std::string& name : SplitList(*wanted)) {
    if (by_name.contains(name)) return by_name[name];
  }
  std::vector<std::string> names;
  for (const auto& [name, address] : by_name) names.push_back(Printable(name));
  throw MakeError(
      ErrorCode::kInvalidArgument,
      "GRADKV_SOCKET_IFNAME is {}, and no such interface has an address here. Use one of "
      "{}.",
      Quote(*wanted), fmt::join(names, ", "));
}

}  // namespace gradkv
