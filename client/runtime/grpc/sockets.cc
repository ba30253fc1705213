#include "client/runtime/grpc/sockets.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <vector>

namespace gradkv {
namespace {

// gRPC closes a socket without a word, and its number is then reused. The inode tells them apart.
struct Socket {
  int fd;
  ino_t inode;
};

ino_t InodeOf(int fd) {
  struct stat status = {};
  return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

struct Registry {
  std::mutex mu;
  std::uint64_t next_id = 0;
  std::map<std::uint64_t, std::vector<Socket>> by_channel;
};

Registry& TheRegistry();

void CloseInChild() {
  for (auto& [id, sockets] : TheRegistry().by_channel) {
    for (const Socket& socket : sockets) {
      if (InodeOf(socket.fd) == socket.inode) close(socket.fd);
    }
    sockets.clear();
  }
  TheRegistry().mu.unlock();
}

Registry& TheRegistry() {
  static Registry* const registry = [] {
    pthread_atfork([] { TheRegistry().mu.lock(); }, [] { TheRegistry().mu.unlock(); },
                   CloseInChild);
    return new Registry;
  }();
  return *registry;
}

std::uint64_t Register() {
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mu);
  return registry.by_channel.try_emplace(registry.next_id++).first->first;
}

}  // namespace

ChannelSockets::ChannelSockets() : id_(Register()) {}

ChannelSockets::~ChannelSockets() {
  const std::scoped_lock lock(TheRegistry().mu);
  TheRegistry().by_channel.erase(id_);
}

std::function<void(int)> ChannelSockets::Watcher() const {
  return [id = id_](int fd) {
    Registry& registry = TheRegistry();
    const std::scoped_lock lock(registry.mu);
    const auto sockets = registry.by_channel.find(id);
    if (sockets == registry.by_channel.end()) return;
    std::erase_if(sockets->second, [fd](const Socket& closed) { return closed.fd == fd; });
    sockets->second.push_back({fd, InodeOf(fd)});
  };
}

void ChannelSockets::ForEach(const std::function<void(int)>& act) const {
  const std::scoped_lock lock(TheRegistry().mu);
  for (const Socket& socket : TheRegistry().by_channel[id_]) {
    const int copy = fcntl(socket.fd, F_DUPFD_CLOEXEC, 0);  // It cannot change between the calls.
    if (copy < 0) continue;
    if (InodeOf(copy) == socket.inode) act(copy);
    close(copy);
  }
}

void ChannelSockets::Cut() const {
  ForEach([](int fd) { shutdown(fd, SHUT_RDWR); });
}

void ChannelSockets::LimitUnsent(int bytes) const {
  ForEach(
      [bytes](int fd) { setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &bytes, sizeof(bytes)); });
}

}  // namespace gradkv
