// How ranks agree on an error: each sends how its attempt came out, and all throw the same.
#pragma once

#include <string>
#include <string_view>

#include "common/core/error.h"

namespace gradkv {

// One byte, which is the error's code or zero, and then the text. So it is never empty.
inline std::string EncodeResult(const Error& failure) {
  return static_cast<char>(failure.code()) + std::string(failure.what());
}

// Runs `attempt`, which returns text or throws an Error.
template <typename Attempt>
std::string TryForAll(const Attempt& attempt) try {
  return '\0' + std::string(attempt());
} catch (const Error& failure) {
  return EncodeResult(failure);
}

// Returns what the attempt did, or throws its error after `where`.
inline std::string DecodeResult(std::string_view message, std::string_view where) {
  if (message.front() == '\0') return std::string(message.substr(1));
  throw MakeError(static_cast<ErrorCode>(message.front()), "{}: {}", where, message.substr(1));
}

}  // namespace gradkv
