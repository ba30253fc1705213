// For LD_PRELOAD. It asks a test's hook about each file-system call under one folder, before the
// call is made. disk.py is the other half.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/types.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <filesystem>
#include <string>
#include <system_error>
#include <thread>

namespace {

// Answers 0 to let the call be, -errno to fail it, the most bytes that it may move, or kCtrlC.
using Hook = long (*)(const char* call, const char* path);
constexpr long kCtrlC = -1'000'000;

std::atomic<Hook> hook = nullptr;
const char* watched = nullptr;
thread_local bool asking = false;

std::string PathOf(int fd, const char* name) {
  const std::string link =
      fd == AT_FDCWD ? "/proc/self/cwd" : "/proc/self/fd/" + std::to_string(fd);
  std::error_code ignored;
  const std::filesystem::path path = std::filesystem::read_symlink(link, ignored);
  return name == nullptr ? path : path / name;
}

long Ask(const char* call, int fd, const char* name) {
  const Hook ask = hook;
  if (ask == nullptr || asking) return 0;
  const std::string path = PathOf(fd, name);
  if (!path.starts_with(watched)) return 0;
  asking = true;
  const long answer = ask(call, path.c_str());
  asking = false;
  if (answer != kCtrlC) return answer;

  // Python would handle the signal inside the hook, so there are no more calls to it.
  hook = nullptr;
  std::raise(SIGINT);
  std::this_thread::sleep_for(std::chrono::milliseconds(200));  // The store looks every 100 ms.
  return 0;
}

int Fail(long answer) {
  errno = static_cast<int>(-answer);
  return -1;
}

template <typename Result, typename... Arguments>
Result Real(const char* call, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, call))(arguments...);
}

template <typename... Arguments>
int Change(const char* call, int fd, const char* name, Arguments... arguments) {
  const long answer = Ask(call, fd, name);
  return answer < 0 ? Fail(answer) : Real<int>(call, arguments...);
}

template <typename Data, typename... Arguments>
ssize_t Move(const char* call, int fd, Data* data, std::size_t bytes, Arguments... more) {
  const long answer = Ask(call, fd, nullptr);
  if (answer < 0) return Fail(answer);
  if (answer > 0) bytes = std::min(bytes, static_cast<std::size_t>(answer));
  return Real<ssize_t>(call, fd, data, bytes, more...);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

void SetHook(const char* folder, Hook next) {
  watched = folder;
  hook = next;
}

ssize_t write(int fd, const void* data, std::size_t bytes) {
  return Move("write", fd, data, bytes);
}

ssize_t pread(int fd, void* data, std::size_t bytes, off_t offset) {
  return Move("pread", fd, data, bytes, offset);
}

int fsync(int fd) { return Change("fsync", fd, nullptr, fd); }

int mkdirat(int fd, const char* name, mode_t mode) noexcept {
  return Change("mkdirat", fd, name, fd, name, mode);
}

int unlinkat(int fd, const char* name, int flags) noexcept {
  return Change("unlinkat", fd, name, fd, name, flags);
}

int renameat(int from_fd, const char* from, int to_fd, const char* to) noexcept {
  return Change("renameat", to_fd, to, from_fd, from, to_fd, to);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
