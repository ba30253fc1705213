// gradkv bench.
#pragma once

#include <optional>
#include <string>

#include "client/cli/exit_status.h"

namespace gradkv::cli {

struct BenchOptions {
  std::string params = "25M";
  std::string optimizer = "rmsprop";
  int workers = 2;
  int rounds = 9;
  std::optional<std::string> servers;  // A list. Without one, it starts a server of its own.
  bool json = false;
};

// Throws if the options are bad, a backend fails, or a result is wrong. It changes the environment
// and forks, so call it before any thread has started.
ExitStatus RunBench(const BenchOptions& options);

}  // namespace gradkv::cli
