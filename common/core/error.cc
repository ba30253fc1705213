#include "common/core/error.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "common/core/text.h"

namespace gradkv {

std::string_view ErrorCodeName(ErrorCode code) {
  switch (code) {
    case ErrorCode::kCancelled:
      return "cancelled";
    case ErrorCode::kInvalidArgument:
      return "invalid_argument";
    case ErrorCode::kDeadlineExceeded:
      return "deadline_exceeded";
    case ErrorCode::kNotFound:
      return "not_found";
    case ErrorCode::kAlreadyExists:
      return "already_exists";
    case ErrorCode::kPermissionDenied:
      return "permission_denied";
    case ErrorCode::kResourceExhausted:
      return "resource_exhausted";
    case ErrorCode::kFailedPrecondition:
      return "failed_precondition";
    case ErrorCode::kAborted:
      return "aborted";
    case ErrorCode::kUnimplemented:
      return "unimplemented";
    case ErrorCode::kInternal:
      return "internal";
    case ErrorCode::kUnavailable:
      return "unavailable";
    case ErrorCode::kDataLoss:
      return "data_loss";
  }
  return "unknown";
}

Error SystemError(std::string_view action) {
  const int number = errno;
  const std::string cause = std::generic_category().message(number);
  if (number == EMFILE || number == ENFILE) {
    return MakeError(ErrorCode::kResourceExhausted, "could not {}: {}. Raise `ulimit -n`.", action,
                     cause);
  }
  if (number == ENOMEM || number == ENOSPC || number == EFBIG) {
    return MakeError(ErrorCode::kResourceExhausted,
                     "could not {}: {}. Free some memory, or raise `ulimit -v` and `ulimit -f`.",
                     action, cause);
  }
  return MakeError(ErrorCode::kInternal, "could not {}: {}.", action, cause);
}

Error AsError(const std::exception& problem) {
  const auto* const error = dynamic_cast<const Error*>(&problem);
  return error != nullptr ? *error : Error(ErrorCode::kInternal, problem.what());
}

Error StoreClosed() {
  return {ErrorCode::kFailedPrecondition, "the store is closed. Create a new one."};
}

std::string Quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += c;
  }
  return Printable(quoted + '"');
}

std::string NameRanks(std::span<const int> ranks) {
  constexpr std::size_t kMostNamed = 8;
  if (ranks.empty()) return "no rank";
  if (ranks.size() == 1) return fmt::format("rank {}", ranks[0]);
  const std::size_t listed = std::min(ranks.size() - 1, kMostNamed);
  const std::size_t rest = ranks.size() - listed;
  return fmt::format("ranks {} and {}", fmt::join(ranks.first(listed), ", "),
                     rest == 1 ? std::to_string(ranks.back()) : fmt::format("{} more", rest));
}

}  // namespace gradkv
