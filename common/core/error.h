// Building blocks for messages that name the cause and the fix.
#pragma once

#include <spdlog/fmt/fmt.h>

#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "gradkv/error.h"

namespace gradkv {

template <typename... Args>
Error MakeError(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

// Reads errno. Call it straight after the system call that failed.
Error SystemError(std::string_view action);

Error StoreClosed();

// The problem itself if it is an Error, and otherwise an internal one with its message.
Error AsError(const std::exception& problem);

// Users' text in double quotes, escaped so that it cannot forge a log line or drive a terminal.
std::string Quote(std::string_view text);

// "rank 2", "ranks 2 and 5", "ranks 1, 2, 3, 4, 5, 6, 7, 8 and 20 more".
std::string NameRanks(std::span<const int> ranks);

}  // namespace gradkv
