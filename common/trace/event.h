// Finished spans, and their form in Chrome's trace format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "common/trace/trace.h"

namespace gradkv::trace {

using Json = nlohmann::ordered_json;

// Never destroyed, so that no span can outlive it.
struct Track {
  explicit Track(Json facts);

  Json metadata;           // The "args" that name it.
  const std::uint32_t id;  // Its "pid". Real ones repeat across hosts, and threads share one.
};

struct Event {
  // Rows that belong to no thread. Linux's thread ids end below these.
  static constexpr int kWaitingRow = 1 << 22;
  static constexpr int kSendingRow = kWaitingRow + 1;  // The first of as many as overlap.

  const Track* track = nullptr;
  int row = 0;
  Kind kind = Kind::kCall;
  const char* name = nullptr;
  std::int64_t start_ns = 0;  // Of the steady clock.
  std::int64_t end_ns = 0;
  std::size_t bytes = 0;
  std::string key = {};
  std::uint64_t round = 0;
  std::size_t keys = 0;
};

// One line of a trace, which says that spans are missing and why.
std::string FormatGap(std::string_view cause);

// Lines for TraceFile::Append. They name their own tracks, since a new run may have replaced the
// file. `epoch_ns` takes the steady clock to the wall clock.
std::string FormatEvents(std::vector<Event> events, std::int64_t epoch_ns);

}  // namespace gradkv::trace
