#pragma once

#include <unistd.h>

#include <cstddef>
#include <filesystem>

namespace gradkv {

inline std::size_t PageSize() {
  static const auto bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

// What this process can still take before the kernel kills it: the least of the host's available
// memory and the room under each of its cgroups. Best effort; SIZE_MAX if nothing can be read.
// `root` is where /proc and /sys are found.
std::size_t AvailableHostBytes(const std::filesystem::path& root = "/");

// Reading that takes a while, so small requests are taken on trust.
inline bool HostHasRoomFor(std::size_t bytes) {
  return bytes < (std::size_t{16} << 20) || bytes <= AvailableHostBytes();
}

// As AvailableHostBytes, but whatever is in use: the least of the host's RAM and the limit of each
// cgroup.
std::size_t TotalHostBytes(const std::filesystem::path& root = "/");

}  // namespace gradkv
