// gradkv status.
#pragma once

#include <string>
#include <vector>

#include "client/cli/exit_status.h"

namespace gradkv::cli {

struct StatusOptions {
  std::vector<std::string> servers;  // Each may be a list. With none, GRADKV_SERVERS.
  bool json = false;
  double timeout_seconds = 5;
};

// Prints what the servers say, and names those that do not answer on standard error. Throws if the
// options are bad.
ExitStatus RunStatus(const StatusOptions& options);

}  // namespace gradkv::cli
