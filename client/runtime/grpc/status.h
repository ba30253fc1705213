#pragma once

#include <chrono>

#include "client/runtime/grpc/endpoint.h"
#include "gradkv/v1/store.pb.h"

namespace gradkv {

// Asks a server what it is doing, with the token and certificates that a worker would use. Throws
// an error that names the server and the cause.
v1::StatusReply FetchStatus(const Endpoint& server, std::chrono::duration<double> timeout);

}  // namespace gradkv
