// What the server does to sockets behind gRPC's back.
#pragma once

#include <string_view>

#include "proto/access.h"

namespace gradkv::server {

// Throws, with the cause, unless the address can be listened on. gRPC does not say why it cannot,
// and is content with any one of a name's addresses.
void CheckAddress(const wire::Address& address);

// Shuts the connection from `peer` down. Cancelling a call does not end a write to a frozen peer.
void CutConnection(std::string_view peer);

}  // namespace gradkv::server
