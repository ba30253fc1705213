#include "client/store/agreement.h"

#include <algorithm>

#include "common/core/error.h"
#include "common/core/hash.h"

namespace gradkv {
namespace {

std::string_view TakeLine(std::string_view& text) {
  if (text.empty()) return "nothing more";
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

Error Disagreement(std::string_view first, std::string_view other, int other_rank) {
  const std::string_view call = TakeLine(first);
  if (const std::string_view other_call = TakeLine(other); other_call != call) {
    return MakeError(ErrorCode::kFailedPrecondition,
                     "ranks disagree: rank 0 called {} while rank {} called {}. Make collective "
                     "calls on every rank, in the same order.",
                     call, other_rank, other_call);
  }
  std::string_view mine;
  std::string_view theirs;
  while (mine == theirs && (!first.empty() || !other.empty())) {
    mine = TakeLine(first);
    theirs = TakeLine(other);
  }
  return MakeError(ErrorCode::kFailedPrecondition,
                   "ranks disagree in {}: rank 0 has {} and rank {} has {}. Make the same call on "
                   "every rank.",
                   call, mine, other_rank, theirs);
}

}  // namespace

std::vector<std::string> RequireAgreement(Backend& backend, int rank, std::string_view call,
                                          const std::vector<std::string>& arguments,
                                          std::string_view payload) {
  std::string message(call);
  for (const std::string& line : arguments) message += '\n' + line;

  // Digests first: an init of many keys among many ranks would otherwise move gigabytes.
  const std::string digest = HashName(message);
  std::vector<std::string> digests = backend.AllGather(call, std::string(digest).append(payload));
  const auto other = std::ranges::adjacent_find(digests, [&](const auto& a, const auto& b) {
    return a.compare(0, digest.size(), b, 0, digest.size()) != 0;
  });
  if (other == digests.end()) {
    for (std::string& each : digests) each.erase(0, digest.size());
    return digests;
  }
  const int leader = backend.elastic() != nullptr ? backend.elastic()->leader() : 0;
  const auto other_rank = static_cast<int>(other - digests.begin()) + 1;
  const std::vector<std::string> messages =
      backend.AllGather(call, rank == leader || rank == other_rank ? message : "");
  throw Disagreement(messages[0], messages[other_rank], other_rank);
}

}  // namespace gradkv
