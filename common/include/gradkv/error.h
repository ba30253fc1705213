#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace gradkv {

// Stable across releases. The numbers are gRPC's, so no boundary needs a table.
enum class ErrorCode {
  kCancelled = 1,           // Interrupted, usually by Ctrl-C.
  kInvalidArgument = 3,     // Wrong shape, dtype, option or backend name.
  kDeadlineExceeded = 4,    // A wait outlasted the store's timeout.
  kNotFound = 5,            // Unknown key.
  kAlreadyExists = 6,       // The key, rank, store name or backend name is taken.
  kPermissionDenied = 7,    // The peer belongs to another user.
  kResourceExhausted = 8,   // Out of memory, or past a stated limit.
  kFailedPrecondition = 9,  // Ranks disagree, or the store is not in a state for this call.
  kAborted = 10,            // Every rank is blocked on another, or one that is needed has left.
  kUnimplemented = 12,      // This build or backend cannot do it.
  kInternal = 13,           // The operating system or a driver failed.
  kUnavailable = 14,        // A peer died, or a device is absent.
  kDataLoss = 15,           // A checkpoint is damaged.
};

// "invalid_argument", "not_found" and so on: what Python's `Error.code` holds.
std::string_view ErrorCodeName(ErrorCode code);

// Every failure. Programs branch on `code()`; `what()` tells people the cause and the fix.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace gradkv
