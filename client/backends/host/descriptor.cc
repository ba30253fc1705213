#include "client/backends/host/descriptor.h"

#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <vector>

namespace gradkv {
namespace {

struct OpenDescriptors {
  std::mutex mu;
  std::vector<int> fds;
};

OpenDescriptors& All() {
  // Never destroyed: a store may be closed while the program exits.
  static OpenDescriptors* const all = [] {
    pthread_atfork([] { All().mu.lock(); }, [] { All().mu.unlock(); },
                   [] {
                     for (const int fd : All().fds) close(fd);
                     All().fds.clear();
                     All().mu.unlock();
                   });
    return new OpenDescriptors;
  }();
  return *all;
}

}  // namespace

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  if (this == &other) return *this;
  Close();
  fd_ = std::exchange(other.fd_, -1);
  pid_ = other.pid_;
  return *this;
}

Descriptor Descriptor::Open(const std::function<int()>& open) {
  Descriptor made;
  made.pid_ = getpid();
  const std::scoped_lock lock(All().mu);
  made.fd_ = open();
  if (made) All().fds.push_back(made.fd_);
  return made;
}

void Descriptor::Close() noexcept {
  const int fd = std::exchange(fd_, -1);
  if (fd < 0 || pid_ != getpid()) return;  // In a child, the number may now be another file's.
  const int saved = errno;
  const std::scoped_lock lock(All().mu);
  std::erase(All().fds, fd);
  close(fd);
  errno = saved;
}

}  // namespace gradkv
