#include "common/core/error.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "common/core/text.h"

namespace gradkv {

std::string_view ErrorCodeName(ErrorCode code) {
  using Named = std::pair<int, std::string_view>;
  static constexpr Named kNames[] = {
      {1, "cancelled"},          {3, "invalid_argument"},    {4, "deadline_exceeded"},
      {5, "not_found"},          {6, "already_exists"},      {7, "permission_denied"},
      {8, "resource_exhausted"}, {9, "failed_precondition"}, {10, "aborted"},
      {12, "unimplemented"},     {13, "internal"},           {14, "unavailable"},
      {15, "data_loss"}};
  const auto* const found = std::ranges::find(kNames, static_cast<int>(code), &Named::first);
  return found == std::end(kNames) ? "unknown" : found->second;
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
