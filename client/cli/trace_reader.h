// Reads what GRADKV_TRACE writes.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/trace/trace.h"

namespace gradkv::cli {

struct TracedSpan {
  std::int64_t start_us = 0;
  std::int64_t end_us = 0;
  trace::Kind kind = trace::Kind::kCall;
};

struct TracedCall {
  std::int64_t start_us = 0;
  std::int64_t end_us = 0;
  std::string name;
  std::string key;
  double bytes = 0;
};

// A rank, or a server.
struct TracedProcess {
  std::string file;
  std::string host;
  std::string server;
  std::string job;
  std::optional<std::int64_t> rank;
  std::int64_t world_size = 0;
  std::vector<TracedSpan> spans;
  std::vector<TracedCall> calls;  // Of a rank. They are among the spans too.
};

struct Traces {
  std::map<std::int64_t, TracedProcess> processes;
  std::set<std::string> notes;
};

// A file that ends early, as after a kill, counts as far as it goes. Throws for any other fault.
Traces ReadTraces(const std::vector<std::string>& files);

}  // namespace gradkv::cli
