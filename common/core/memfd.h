// Reading another process's memfd, which its user finds by name under /proc/PID/fd.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>

#include "common/core/file_descriptor.h"

namespace gradkv {

inline bool IsMemfd(const std::filesystem::path& link, std::string_view name,
                    std::error_code& error) {
  return read_symlink(link, error).native() == "/memfd:" + std::string(name) + " (deleted)";
}

// The process may put anything under that number at any moment, a pipe or a device included. So
// the file is held first, looked at, and only then opened.
inline FileDescriptor OpenMemfd(const std::filesystem::path& link, std::string_view name,
                                struct stat& facts) {
  const auto open_file = [](const std::filesystem::path& path, int flags) {
    return FileDescriptor::Open([&] { return open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK); });
  };
  const FileDescriptor held = open_file(link, O_PATH);
  const std::filesystem::path own = "/proc/self/fd/" + std::to_string(held.get());
  std::error_code error;
  if (!held || !IsMemfd(own, name, error) || fstat(held.get(), &facts) != 0 ||
      !S_ISREG(facts.st_mode)) {
    return {};
  }
  return open_file(own, O_RDONLY);
}

}  // namespace gradkv
