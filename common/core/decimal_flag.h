// For the two programs' whole-number flags.
#pragma once

#include <CLI/Error.hpp>
#include <charconv>
#include <string>

#include "common/core/error.h"

namespace gradkv {

// CLI11 alone would read 010 as octal.
inline std::string AsDecimal(const std::string& text) {
  int number = 0;
  const char* const end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, number);
  if (error == std::errc() && rest == end) return std::to_string(number);
  throw CLI::ValidationError(Quote(text) + (error == std::errc::result_out_of_range
                                                ? " is out of range"
                                                : " is not a whole decimal number"));
}

}  // namespace gradkv
