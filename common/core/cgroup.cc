#include "common/core/cgroup.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>

#include "common/core/text.h"

namespace gradkv {

// A line is "0::/path", or "4:cpu,cpuacct:/path".
std::vector<std::filesystem::path> CgroupFolders(const std::filesystem::path& root,
                                                 std::string_view controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, names, path; std::getline(groups, id, ':') &&
                                    std::getline(groups, names, ':') &&
                                    std::getline(groups, path);) {
    if (!names.empty() && std::ranges::count(SplitList(names), controller) == 0) continue;
    std::filesystem::path folder = root / "sys/fs/cgroup" / (names.empty() ? "" : controller);
    for (const std::filesystem::path& part : std::filesystem::path(path)) {
      if (part != "/") folder /= part;
      folders.push_back(folder);
    }
  }
  return folders;
}

std::optional<std::size_t> ReadCount(const std::filesystem::path& file, std::string_view label) {
  std::ifstream words(file);
  for (std::string word; !label.empty() && words >> word && word != label;) {
  }
  std::int64_t number = 0;
  if (words >> number && number >= 0) return number;
  return std::nullopt;
}

}  // namespace gradkv
