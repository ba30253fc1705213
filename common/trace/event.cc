#include "common/trace/event.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <tuple>
#include <utility>

namespace gradkv::trace {
namespace {

std::string HostName() {
  std::array<char, 256> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Bytes that are not UTF-8 become U+FFFD.
std::string Line(const Json& event) {
  return ',' + event.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
}

void AddNames(const std::vector<Event>& events, std::string& text) {
  std::set<const Track*> tracks;
  std::set<std::pair<const Track*, int>> rows;
  for (const Event& event : events) {
    const Track& track = *event.track;
    if (tracks.insert(&track).second) {
      text += Line(
          {{"ph", "M"}, {"name", "process_name"}, {"pid", track.id}, {"args", track.metadata}});
    }
    if (event.row >= Event::kWaitingRow && rows.emplace(&track, event.row).second) {
      const Json args = {{"name", event.row == Event::kWaitingRow ? "waiting" : "sending"}};
      text += Line({{"ph", "M"},
                    {"name", "thread_name"},
                    {"pid", track.id},
                    {"tid", event.row},
                    {"args", args}});
    }
  }
}

}  // namespace

Track::Track(Json facts)
    : metadata(std::move(facts)), id((std::random_device()() >> 2U) | (1U << 30U)) {
  metadata["host"] = HostName();
  metadata["process"] = getpid();
}

std::string FormatGap(std::string_view cause) {
  return Line({{"ph", "M"}, {"name", "gap"}, {"pid", 0}, {"args", {{"cause", cause}}}});
}

std::string FormatEvents(std::vector<Event> events, std::int64_t epoch_ns) {
  std::string text;
  AddNames(events, text);
  // Of two that start in the same microsecond, a viewer takes the first for the outer one.
  std::ranges::sort(events, [](const Event& a, const Event& b) {
    return std::tie(a.start_ns, b.end_ns) < std::tie(b.start_ns, a.end_ns);
  });
  for (const Event& event : events) {
    // Whole microseconds: a double has no room for more, and rounding would break the nesting.
    const std::int64_t start = (event.start_ns + epoch_ns) / 1000;
    const std::int64_t end = (event.end_ns + epoch_ns) / 1000;
    Json args = Json::object();
    if (event.bytes > 0) args["bytes"] = event.bytes;
    if (!event.key.empty()) args["key"] = event.key;
    if (event.round > 0) args["round"] = event.round;
    if (event.keys > 1) args["keys"] = event.keys;
    text += Line({{"ph", "X"},
                  {"cat", NameOf(event.kind)},
                  {"name", event.name},
                  {"pid", event.track->id},
                  {"tid", event.row},
                  {"ts", start},
                  {"dur", end - start},
                  {"args", std::move(args)}});
  }
  return text;
}

}  // namespace gradkv::trace
