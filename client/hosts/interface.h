// Which of this host's addresses the job's other hosts can reach.
#pragma once

#include <optional>
#include <string>

namespace gradkv {

// The address from which this host talks to `host`. Throws if the name or the route is unknown.
std::string AddressToward(const std::string& host);

// That of the interface in GRADKV_SOCKET_IFNAME, if it is set. Throws if there is no such
// interface.
std::optional<std::string> AddressOfNamedInterface();

}  // namespace gradkv
