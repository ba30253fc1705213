#pragma once

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <optional>
#include <string>

#include "common/core/text.h"

namespace gradkv {

// What a shell makes of ~user, or with no user of ~.
inline std::optional<std::filesystem::path> HomeFolder(const std::string& user = {}) {
  if (const std::optional<std::string> home = GetEnv("HOME"); home && user.empty()) return *home;
  passwd entry = {};
  passwd* found = nullptr;
  std::array<char, 16384> texts = {};
  user.empty() ? getpwuid_r(geteuid(), &entry, texts.data(), texts.size(), &found)
               : getpwnam_r(user.c_str(), &entry, texts.data(), texts.size(), &found);
  if (found == nullptr) return std::nullopt;
  return found->pw_dir;
}

}  // namespace gradkv
