#pragma once

#include <string>

#include "server/server.h"

namespace gradkv {

// The server inside this worker, which starts at the first call with these arguments. It serves all
// of the worker's stores and never stops, since the others may outlast the store that started it.
const server::Server& HostServer(int rank, const wire::Address& listen, const std::string& secret);

}  // namespace gradkv
