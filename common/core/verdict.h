#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "gradkv/error.h"

namespace gradkv {

// How something that one worker tried came out, in a form that it can send to the others.
struct Verdict {
  std::optional<ErrorCode> error;
  std::string text;  // The error's message, or else the result.

  // Runs `attempt`, which returns text or throws an Error.
  template <typename Attempt>
  static Verdict Of(const Attempt& attempt) try {
    return {std::nullopt, attempt()};
  } catch (const Error& failure) {
    return {failure.code(), failure.what()};
  }

  // One byte, which is zero or the error's code, and then the text. So it is never empty.
  std::string Encode() const { return (error ? static_cast<char>(*error) : '\0') + text; }

  static Verdict Decode(std::string_view message) {
    const char code = message.front();
    return {code == '\0' ? std::nullopt : std::optional(static_cast<ErrorCode>(code)),
            std::string(message.substr(1))};
  }
};

}  // namespace gradkv
