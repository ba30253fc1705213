#include "common/core/file_descriptor.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

namespace gradkv {
namespace {

struct Mapping {
  int fd;
  off_t offset;
  std::size_t bytes;
};

struct OpenDescriptors {
  std::mutex mu;
  std::vector<int> fds;
  std::map<void*, Mapping> mappings;

  void LetGoInChild() {
    for (const auto& [base, mapping] : std::exchange(mappings, {})) {
      std::ignore = mmap(base, mapping.bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, mapping.fd, mapping.offset);
    }
    for (const int fd : std::exchange(fds, {})) close(fd);
  }
};

OpenDescriptors& All() {
  // Never destroyed: a store may be closed while the program exits.
  static OpenDescriptors* const all = [] {
    pthread_atfork([] { All().mu.lock(); }, [] { All().mu.unlock(); },
                   [] {
                     All().LetGoInChild();
                     All().mu.unlock();
                   });
    return new OpenDescriptors;
  }();
  return *all;
}

}  // namespace

FileDescriptor& FileDescriptor::operator=(FileDescriptor&& other) noexcept {
  if (this == &other) return *this;
  Close();
  fd_ = std::exchange(other.fd_, -1);
  pid_ = other.pid_;
  return *this;
}

FileDescriptor FileDescriptor::Open(const std::function<int()>& open) {
  FileDescriptor made;
  made.pid_ = getpid();
  const std::scoped_lock lock(All().mu);
  made.fd_ = open();
  if (made) All().fds.push_back(made.fd_);
  return made;
}

std::byte* FileDescriptor::Map(std::size_t offset, std::size_t bytes) const {
  const Mapping mapping{fd_, static_cast<off_t>(offset), bytes};
  const std::scoped_lock lock(All().mu);
  void* const base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, mapping.offset);
  if (base == MAP_FAILED) return nullptr;
  All().mappings.emplace(base, mapping);
  return static_cast<std::byte*>(base);
}

void FileDescriptor::Unmap(void* base, std::size_t bytes) noexcept {
  const std::scoped_lock lock(All().mu);
  All().mappings.erase(base);
  munmap(base, bytes);
}

void FileDescriptor::Close() noexcept {
  const int fd = std::exchange(fd_, -1);
  if (fd < 0 || pid_ != getpid()) return;  // In a child, the number may now be another file's.
  const int saved = errno;
  const std::scoped_lock lock(All().mu);
  std::erase(All().fds, fd);
  close(fd);
  errno = saved;
}

}  // namespace gradkv
