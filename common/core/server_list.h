// Lists of servers, as workers and `gradkv status` take them. It needs no gRPC.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "common/core/text.h"

namespace gradkv {

inline constexpr const char* kServersVariable = "GRADKV_SERVERS";

// Commas, spaces and line ends all part them.
inline std::vector<std::string> SplitServers(std::string list) {
  std::ranges::replace_if(list, [](char c) { return c == ' ' || c == '\t' || c == '\n'; }, ',');
  return SplitList(list);
}

inline std::vector<std::string> ServersInEnvironment() {
  return SplitServers(GetEnv(kServersVariable).value_or(""));
}

}  // namespace gradkv
