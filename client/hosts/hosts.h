// Joining a store through servers: those that are named, those inside the workers, or both.
#pragma once

#include <memory>
#include <string_view>

#include "gradkv/store.h"

namespace gradkv {

class GrpcCoordinator;

// All are collective.

// Whether the ranks are on several hosts. Where the launcher does not say, they ask each other.
bool SpansHosts(const StoreOptions& options);

// For `distributed`, as its options and the environment say.
std::unique_ptr<GrpcCoordinator> JoinServers(const StoreOptions& options);

// Through a server on each host and no other.
std::unique_ptr<GrpcCoordinator> JoinHosts(const StoreOptions& options, std::string_view backend);

}  // namespace gradkv
