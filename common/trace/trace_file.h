#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string_view>

namespace gradkv::trace {

// One JSON file that several processes write. Each event is a line that starts with a comma, and
// the closing brackets have no newline. So a writer, under a lock, starts after the last newline:
// that removes the brackets, or half a line that a killed writer left.
//
// Each process also holds a shared lock while it lives. A worker that finds no other worker's
// starts a new run, and empties the file. A server does so only if it finds nobody's.
class TraceFile {
 public:
  enum class Role : std::uint8_t { kWorker, kServer };
  enum class Outcome : std::uint8_t { kWritten, kLocked, kFull };

  static constexpr std::size_t kMaxBytes = std::size_t{256} << 20;
  static constexpr std::chrono::seconds kLockWait{2};

  // Like Append, it throws an Error that names the path.
  TraceFile(const std::filesystem::path& path, Role role);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  const std::filesystem::path& path() const { return path_; }
  bool IsAt(const std::filesystem::path& path) const;

  // Waits up to kLockWait for another writer. The lines that cross kMaxBytes are the last.
  Outcome Append(std::string_view lines);

 private:
  void Join(Role role);
  bool LockToWrite();
  std::size_t EndOfLastLine(std::size_t size) const;
  void WriteFrom(std::size_t offset, std::string_view lines);
  [[noreturn]] void ThrowSystemError() const;
  [[noreturn]] void Throw(std::string_view cause) const;

  std::filesystem::path path_;
  int fd_ = -1;
};

}  // namespace gradkv::trace
