#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

namespace gradkv {

// The folders of this process's cgroup and of each one around it, under version 2 and under version
// 1's `controller`. `root` is where /proc and /sys are found.
std::vector<std::filesystem::path> CgroupFolders(const std::filesystem::path& root,
                                                 std::string_view controller);

// The number after the word `label`, or the file's first if there is no label. "max" and -1, which
// stand for no limit, give nothing.
std::optional<std::size_t> ReadCount(const std::filesystem::path& file,
                                     std::string_view label = {});

}  // namespace gradkv
