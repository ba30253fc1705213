#pragma once

#include <sys/types.h>

#include <functional>
#include <utility>

namespace gradkv {

// Owns a file descriptor that a forked child does not inherit. A child that kept a worker's
// socket, as a DataLoader's would, hides that worker's death and holds on to the store's name.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor() { Close(); }

  // Takes what `open` returns; no fork comes between the two. `open` may not block. If it
  // returns -1 the result is empty, and errno is kept.
  static Descriptor Open(const std::function<int()>& open);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void Close() noexcept;

 private:
  int fd_ = -1;
  pid_t pid_ = 0;
};

}  // namespace gradkv
