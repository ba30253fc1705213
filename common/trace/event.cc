#include "common/trace/event.h"

#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <random>
#include <set>
#include <tuple>
#include <utility>

#include "common/core/text.h"

namespace gradkv::trace {
namespace {

std::string HostName() {
  std::array<char, 256> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

void AddNames(const std::vector<Event>& events, std::string& text) {
  std::set<const Track*> tracks;
  std::set<std::pair<const Track*, int>> rows;
  for (const Event& event : events) {
    if (tracks.insert(event.track).second) {
      text += fmt::format(R"(,{{"ph":"M","name":"process_name","pid":{},"args":{}}})"
                          "\n",
                          event.track->id, event.track->metadata);
    }
    if (event.row >= Event::kWaitingRow && rows.emplace(event.track, event.row).second) {
      text += fmt::format(
          R"(,{{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})"
          "\n",
          event.track->id, event.row, event.row == Event::kWaitingRow ? "waiting" : "sending");
    }
  }
}

}  // namespace

Track::Track(std::string_view name, std::string_view facts)
    : metadata(fmt::format(R"({{"name":{},{},"host":{},"process":{}}})", JsonText(name), facts,
                           JsonText(HostName()), getpid())),
      id((std::random_device()() >> 2U) | (1U << 30U)) {}

std::string JsonText(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    const bool plain = static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\';
    escaped += plain ? std::string(1, c) : fmt::format("\\u{:04x}", static_cast<int>(c));
  }
  // Every backslash now starts a \u, so a \x can only be Printable's.
  std::string json = '"' + Printable(escaped) + '"';
  for (std::size_t at = 0; (at = json.find("\\x", at)) != std::string::npos;) {
    json.replace(at, 4, "\\ufffd");
  }
  return json;
}

std::string FormatEvents(std::vector<Event> events, std::int64_t epoch_ns) {
  std::string text;
  AddNames(events, text);
  // Of two that start in the same microsecond, a viewer takes the first for the outer one.
  std::ranges::sort(events, [](const Event& a, const Event& b) {
    return std::tie(a.start_ns, b.end_ns) < std::tie(b.start_ns, a.end_ns);
  });
  const auto out = std::back_inserter(text);
  for (const Event& event : events) {
    // Whole microseconds: a double has no room for more, and rounding would break the nesting.
    const std::int64_t start = (event.start_ns + epoch_ns) / 1000;
    const std::int64_t end = (event.end_ns + epoch_ns) / 1000;
    fmt::format_to(
        out, R"(,{{"ph":"X","cat":"{}","name":"{}","pid":{},"tid":{},"ts":{},"dur":{},"args":{{)",
        NameOf(event.kind), event.name, event.track->id, event.row, start, end - start);
    if (event.bytes > 0) fmt::format_to(out, R"("bytes":{},)", event.bytes);
    if (!event.key.empty()) fmt::format_to(out, R"("key":{},)", JsonText(event.key));
    if (event.round > 0) fmt::format_to(out, R"("round":{},)", event.round);
    if (event.keys > 1) fmt::format_to(out, R"("keys":{},)", event.keys);
    if (text.back() == ',') text.pop_back();
    text += "}}\n";
  }
  return text;
}

}  // namespace gradkv::trace
