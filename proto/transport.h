// How both ends set gRPC up.
#pragma once

#include <chrono>
#include <functional>

#include "proto/access.h"

namespace grpc {
class ChannelArguments;
}

namespace gradkv::wire {

void PrepareProcess();  // Before its first use of gRPC.

// A peer that is silent for `keepalive` is given up. `on_socket` sees each socket as it opens.
// Throws kInvalidArgument if GRADKV_TCP_CONGESTION names what this process may not use.
void SetUpTransport(grpc::ChannelArguments& arguments, const Address& server,
                    std::chrono::duration<double> keepalive,
                    std::function<void(int fd)> on_socket = {});

}  // namespace gradkv::wire
