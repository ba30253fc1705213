#pragma once

#include <string_view>

#include "client/backends/device/peers.h"

namespace gradkv {

// Collective. For workers that share a host.
ControlPlane JoinOnOneHost(const StoreOptions& options, std::string_view backend);

}  // namespace gradkv
