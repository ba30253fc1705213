#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <utility>

namespace gradkv {

// Owns a file descriptor that a forked child does not inherit. A child that kept a worker's
// socket, as a DataLoader's would, hides that worker's death and holds on to the store's name.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  FileDescriptor(FileDescriptor&& other) noexcept { *this = std::move(other); }
  FileDescriptor& operator=(FileDescriptor&& other) noexcept;
  ~FileDescriptor() { Close(); }

  // Takes what `open` returns; no fork comes between the two. `open` may not block. If it
  // returns -1 the result is empty, and errno is kept.
  static FileDescriptor Open(const std::function<int()>& open);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void Close() noexcept;

  // Maps a part of the file, shared. In a forked child it becomes private, so that the child's
  // writes do not reach a model's weights. Null on failure. Unmap it before the file is closed.
  std::byte* Map(std::size_t offset, std::size_t bytes) const;
  static void Unmap(void* base, std::size_t bytes) noexcept;

 private:
  int fd_ = -1;
  pid_t pid_ = 0;
};

}  // namespace gradkv
