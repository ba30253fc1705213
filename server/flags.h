// What the user asks of gradkv-server: flags first, then the config file, then the environment.
#pragma once

#include <optional>

#include "proto/access.h"
#include "server/server.h"

namespace gradkv::server {

struct Flags {
  ServerOptions server;
  std::optional<wire::Address> metrics;
};

// Reads the files that the flags name, and logs a warning for each risk that they take. Gives
// nothing if it has answered --help or --version. Throws kInvalidArgument.
std::optional<Flags> ParseFlags(int argc, const char* const* argv);

}  // namespace gradkv::server
