#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gradkv {

std::string_view Trim(std::string_view text);
std::string Lower(std::string_view text);

// Writes control characters, and bytes that are not UTF-8, as \xNN. What is left cannot forge a
// log line or drive a terminal.
std::string Printable(std::string_view text);

// The trimmed, non-empty parts of "a, b,c".
std::vector<std::string> SplitList(std::string_view text);

// A variable that is set but empty counts as unset.
std::optional<std::string> GetEnv(const char* name);

// Throws kInvalidArgument if the variable holds anything but a whole number.
std::optional<int> GetEnvInt(const char* name);

}  // namespace gradkv
