#include "common/memory/host_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace gradkv {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kUnknown = std::numeric_limits<std::size_t>::max();

// The number after the word `label`, or the file's first if there is no label.
std::optional<std::size_t> ReadNumber(const fs::path& path, std::string_view label = {}) {
  std::ifstream file(path);
  for (std::string word; !label.empty() && file >> word && word != label;) {
  }
  std::size_t number = 0;
  if (file >> number) return number;
  return std::nullopt;
}

struct CgroupFiles {
  std::string_view mount, limit, used, active_cache, inactive_cache;
};

constexpr CgroupFiles kV1 = {"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                             "memory.usage_in_bytes", "total_active_file", "total_inactive_file"};
constexpr CgroupFiles kV2 = {"sys/fs/cgroup", "memory.max", "memory.current", "active_file",
                             "inactive_file"};

std::size_t RoomIn(const fs::path& group, const CgroupFiles& files) {
  const std::optional<std::size_t> limit = ReadNumber(group / files.limit);
  if (!limit) return kUnknown;
  // The page cache counts as used, but the kernel drops it before it kills.
  const std::size_t cache = ReadNumber(group / "memory.stat", files.active_cache).value_or(0) +
                            ReadNumber(group / "memory.stat", files.inactive_cache).value_or(0);
  const std::size_t used = ReadNumber(group / files.used).value_or(0);
  return *limit - std::min(*limit, used - std::min(used, cache));
}

std::size_t LimitOf(const fs::path& group, const CgroupFiles& files) {
  return ReadNumber(group / files.limit).value_or(kUnknown);
}

// The least of the host's figure for `label`, and of `measure` on each enclosing cgroup.
std::size_t Least(const fs::path& root, std::string_view label,
                  std::size_t (*measure)(const fs::path&, const CgroupFiles&)) {
  const std::optional<std::size_t> kib = ReadNumber(root / "proc/meminfo", label);
  std::size_t least = kib ? *kib * 1024 : kUnknown;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool v2 = line.starts_with("0::");
    const std::size_t slash = line.find('/');
    if (slash == std::string::npos || (!v2 && line.find("memory") > slash)) continue;
    const CgroupFiles& files = v2 ? kV2 : kV1;
    fs::path group = root / files.mount;
    for (const fs::path& part : fs::path(line.substr(slash))) {
      if (part != "/") group /= part;
      least = std::min(least, measure(group, files));
    }
  }
  return least;
}

}  // namespace

std::size_t AvailableHostBytes(const fs::path& root) {
  return Least(root, "MemAvailable:", RoomIn);
}

std::size_t TotalHostBytes(const fs::path& root) { return Least(root, "MemTotal:", LimitOf); }

}  // namespace gradkv
