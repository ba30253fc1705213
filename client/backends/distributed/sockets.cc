#include "client/backends/distributed/sockets.h"

#include <fcntl.h>
#include <grpc/support/sync.h>
#include <grpcpp/support/channel_arguments.h>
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

// ChannelArguments::SetSocketMutator is public, but the layout of its argument is in a header that
// gRPC does not install. It has kept this one since 1.39, and the fault tests would show a change.
struct Mutator {
  struct Methods {
    bool (*on_socket)(int fd, Mutator* self);
    int (*compare)(Mutator* a, Mutator* b);
    void (*destroy)(Mutator* self);
    void* on_socket_with_usage;
  };

  const Methods* methods;
  gpr_refcount references;
  std::uint64_t channel;
};

constexpr Mutator::Methods kMethods = {
    [](int fd, Mutator* self) {
      Registry& registry = TheRegistry();
      const std::scoped_lock lock(registry.mu);
      const auto sockets = registry.by_channel.find(self->channel);
      if (sockets != registry.by_channel.end()) sockets->second.push_back({fd, InodeOf(fd)});
      return true;
    },
    [](Mutator* a, Mutator* b) {
      return a->channel < b->channel ? -1 : +(a->channel > b->channel);
    },
    [](Mutator* self) { delete self; },
    nullptr,
};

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

void ChannelSockets::Watch(grpc::ChannelArguments& arguments) const {
  auto* const mutator = new Mutator{&kMethods, {}, id_};
  gpr_ref_init(&mutator->references, 1);
  arguments.SetSocketMutator(reinterpret_cast<grpc_socket_mutator*>(mutator));  // It takes it.
}

void ChannelSockets::Cut() const {
  const std::scoped_lock lock(TheRegistry().mu);
  for (const Socket& socket : TheRegistry().by_channel[id_]) {
    const int copy = fcntl(socket.fd, F_DUPFD_CLOEXEC, 0);  // It cannot change between the calls.
    if (copy < 0) continue;
    if (InodeOf(copy) == socket.inode) shutdown(copy, SHUT_RDWR);
    close(copy);
  }
}

}  // namespace gradkv
