#include "common/trace/trace_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>

#include "common/core/error.h"
#include "common/trace/event.h"

namespace gradkv::trace {
namespace {

// Its first event is there so that all others can start with a comma.
constexpr std::string_view kHeader = R"({"traceEvents":[)"
                                     "\n"
                                     R"({"ph":"M","name":"gradkv","pid":0,"args":{"version":1}})"
                                     "\n";
constexpr std::string_view kBrackets = "]}";
constexpr std::size_t kLongestLine = 8192;

// The bytes that are locked. The locks belong to the open file, so they last even if the program
// opens and closes the same path.
constexpr off_t kWriter = 0;
constexpr off_t kWorkers = 1;
constexpr off_t kServers = 2;

struct flock Range(int type, off_t first, off_t bytes = 1) {
  struct flock range = {};
  range.l_type = static_cast<decltype(range.l_type)>(type);
  range.l_whence = SEEK_SET;
  range.l_start = first;
  range.l_len = bytes;
  return range;
}

bool SetLock(int fd, int type, off_t byte) {
  struct flock range = Range(type, byte);
  return fcntl(fd, F_OFD_SETLK, &range) == 0;
}

struct Unlocker {
  int fd;
  ~Unlocker() { SetLock(fd, F_UNLCK, kWriter); }
};

}  // namespace

TraceFile::TraceFile(const std::filesystem::path& path, Role role) {
  std::error_code problem;
  path_ = std::filesystem::absolute(path, problem);  // The program may change its folder.
  if (problem) path_ = path;
  fd_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
  if (fd_ < 0) ThrowSystemError();
  try {
    Join(role);
  } catch (...) {
    close(fd_);
    throw;
  }
}

TraceFile::~TraceFile() { close(fd_); }

void TraceFile::Join(Role role) {
  struct stat status = {};
  if (fstat(fd_, &status) != 0) ThrowSystemError();
  if (!S_ISREG(status.st_mode)) Throw("it is not a regular file");
  if (!LockToWrite()) Throw("another process, which may be stopped, keeps it locked");
  const Unlocker unlocker{fd_};
  struct flock others = Range(F_WRLCK, kWorkers, role == Role::kWorker ? 1 : 2);
  if (fcntl(fd_, F_OFD_GETLK, &others) != 0) ThrowSystemError();
  if (!SetLock(fd_, F_RDLCK, role == Role::kWorker ? kWorkers : kServers)) ThrowSystemError();
  if (others.l_type == F_UNLCK) WriteFrom(0, kHeader);
}

bool TraceFile::IsAt(const std::filesystem::path& path) const {
  struct stat named = {};
  struct stat own = {};
  return stat(path.c_str(), &named) == 0 && fstat(fd_, &own) == 0 && named.st_dev == own.st_dev &&
         named.st_ino == own.st_ino;
}

bool TraceFile::LockToWrite() {
  const auto deadline = std::chrono::steady_clock::now() + kLockWait;
  while (!SetLock(fd_, F_WRLCK, kWriter)) {
    if (errno != EAGAIN && errno != EACCES && errno != EINTR) ThrowSystemError();
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

TraceFile::Outcome TraceFile::Append(std::string_view lines) {
  if (!LockToWrite()) return Outcome::kLocked;
  const Unlocker unlocker{fd_};
  struct stat status = {};
  if (fstat(fd_, &status) != 0) ThrowSystemError();
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size >= kMaxBytes) return Outcome::kFull;

  const std::size_t end = EndOfLastLine(size);
  const std::size_t kept = end < kHeader.size() ? 0 : end;
  std::string text(kept == 0 ? kHeader : "");
  text += lines;
  const bool fills = kept + text.size() + kBrackets.size() >= kMaxBytes;
  if (fills) text += FormatGap("the file reached its limit");
  WriteFrom(kept, text);
  return fills ? Outcome::kFull : Outcome::kWritten;
}

std::size_t TraceFile::EndOfLastLine(std::size_t size) const {
  std::string tail(std::min(size, kLongestLine), '\0');
  const std::size_t start = size - tail.size();
  if (pread(fd_, tail.data(), tail.size(), static_cast<off_t>(start)) < 0) ThrowSystemError();
  const std::size_t newline = tail.rfind('\n');
  return newline == std::string::npos ? 0 : start + newline + 1;
}

void TraceFile::WriteFrom(std::size_t offset, std::string_view lines) {
  const auto replace_end = [&](std::string_view rest) {
    auto at = static_cast<off_t>(offset);
    if (ftruncate(fd_, at) != 0) return false;
    while (!rest.empty()) {
      const ssize_t written = pwrite(fd_, rest.data(), rest.size(), at);
      if (written < 0 && errno == EINTR) continue;
      if (written <= 0) return false;
      rest.remove_prefix(static_cast<std::size_t>(written));
      at += written;
    }
    return true;
  };
  if (replace_end(std::string(lines).append(kBrackets))) return;
  const std::string cause = std::generic_category().message(errno);
  if (offset > 0) replace_end(kBrackets);  // On a full disk, what was there stays valid.
  Throw(cause);
}

void TraceFile::ThrowSystemError() const { Throw(std::generic_category().message(errno)); }

void TraceFile::Throw(std::string_view cause) const {
  throw MakeError(
      ErrorCode::kInvalidArgument,
      "could not write the trace {}: {}. Set GRADKV_TRACE to another file, or unset it.",
      Quote(path_.string()), cause);
}

}  // namespace gradkv::trace
