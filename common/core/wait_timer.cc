#include "common/core/wait_timer.h"

#include <charconv>
#include <cmath>

#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv {
namespace {

WaitTimer::Seconds SecondsFromEnv(const char* name, WaitTimer::Seconds usual) {
  const std::optional<std::string> text = GetEnv(name);
  if (!text) return usual;
  double seconds = 0;
  const char* const end = text->data() + text->size();
  const auto [rest, error] = std::from_chars(text->data(), end, seconds);
  if (error != std::errc() || rest != end || !std::isfinite(seconds) || seconds <= 0) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} is {}. Set it to a number of seconds above 0, or unset it.", name,
                    Quote(*text));
  }
  return WaitTimer::Seconds(seconds);
}

}  // namespace

WaitTimer::Seconds WaitTimer::WarningInterval() {
  static const Seconds interval = SecondsFromEnv("GRADKV_STALL_WARNING", kStallWarningEvery);
  return interval;
}

WaitTimer::Seconds WaitTimer::JoinWait(Seconds usual) {
  return SecondsFromEnv("GRADKV_JOIN_WAIT", usual);
}

}  // namespace gradkv
