// gradkv trace.
#pragma once

#include <string>
#include <vector>

#include "client/cli/exit_status.h"

namespace gradkv::cli {

struct TraceOptions {
  std::vector<std::string> files;
  bool json = false;
};

// Prints the summary of the files. Throws if one is not a trace.
ExitStatus RunTrace(const TraceOptions& options);

}  // namespace gradkv::cli
