#include "common/memory/host_memory.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <string_view>

#include "common/core/cgroup.h"

namespace gradkv {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kUnknown = std::numeric_limits<std::size_t>::max();

// Above memory.high the kernel does not kill, but all but stops the process. The last file is
// version 1's.
std::size_t LimitOf(const fs::path& group) {
  std::size_t limit = kUnknown;
  for (const char* const file : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    limit = std::min(limit, ReadCount(group / file).value_or(kUnknown));
  }
  return limit;
}

std::size_t RoomIn(const fs::path& group) {
  const std::size_t limit = LimitOf(group);
  if (limit == kUnknown) return kUnknown;
  const std::optional<std::size_t> v1 = ReadCount(group / "memory.usage_in_bytes");
  const std::size_t used = v1 ? *v1 : ReadCount(group / "memory.current").value_or(0);
  // The page cache counts as used, but the kernel drops it before it kills.
  const fs::path stat = group / "memory.stat";
  const std::size_t cache =
      ReadCount(stat, v1 ? "total_active_file" : "active_file").value_or(0) +
      ReadCount(stat, v1 ? "total_inactive_file" : "inactive_file").value_or(0);
  return limit - std::min(limit, used - std::min(used, cache));
}

// The least of the host's figure for `label`, and of `measure` on each enclosing cgroup.
std::size_t Least(const fs::path& root, std::string_view label,
                  std::size_t (*measure)(const fs::path&)) {
  const std::optional<std::size_t> kib = ReadCount(root / "proc/meminfo", label);
  std::size_t least = kib ? *kib * 1024 : kUnknown;
  for (const fs::path& group : CgroupFolders(root, "memory")) {
    least = std::min(least, measure(group));
  }
  return least;
}

}  // namespace

std::size_t AvailableHostBytes(const fs::path& root) {
  return Least(root, "MemAvailable:", RoomIn);
}

std::size_t TotalHostBytes(const fs::path& root) { return Least(root, "MemTotal:", LimitOf); }

}  // namespace gradkv
