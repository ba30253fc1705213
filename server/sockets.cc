#include "server/sockets.h"

#include <fcntl.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <system_error>
#include <vector>

#include "common/core/error.h"

namespace gradkv::server {
namespace {

std::string PeerOf(int fd) {
  sockaddr_storage storage = {};
  auto* const peer = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  std::array<char, NI_MAXHOST> host = {};
  std::array<char, NI_MAXSERV> port = {};
  if (getpeername(fd, peer, &size) != 0 || storage.ss_family == AF_UNIX ||
      getnameinfo(peer, size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  std::string_view name = host.data();
  if (name.starts_with("::ffff:")) name.remove_prefix(7);  // gRPC calls it by its IPv4 address.
  return wire::Address{std::string(name), std::stoi(port.data())}.text();
}

}  // namespace

void CheckAddress(const wire::Address& address) {
  const auto refuse = [&address](ErrorCode code, std::string_view cause, std::string_view fix) {
    throw MakeError(code, "cannot listen on {}: {}. {}", address.text(), cause, fix);
  };
  addrinfo hints = {};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int code = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    refuse(ErrorCode::kInvalidArgument, gai_strerror(code), "Use one of this host's addresses.");
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  std::vector<int> errors;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    const int probe = socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const int on = 1;
    setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    errors.push_back(bind(probe, each->ai_addr, each->ai_addrlen) == 0 ? 0 : errno);
    close(probe);
  }
  if (std::ranges::count(errors, EADDRINUSE) > 0) {
    refuse(ErrorCode::kAlreadyExists, "the port is in use",
           "Stop the program that has it, or choose another; port 0 picks a free one.");
  }
  if (std::ranges::count(errors, 0) == 0) {
    refuse(ErrorCode::kInvalidArgument, std::generic_category().message(errors.front()),
           "Use one of this host's addresses, and a port above 1023.");
  }
}

void CutConnection(std::string_view peer) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    // gRPC may close the original, and reuse its number, between the next two calls.
    const int copy = fcntl(std::stoi(entry.path().filename()), F_DUPFD_CLOEXEC, 0);
    if (copy < 0) continue;
    if (PeerOf(copy) == peer) shutdown(copy, SHUT_RDWR);
    close(copy);
  }
}

}  // namespace gradkv::server
