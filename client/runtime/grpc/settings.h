// What a store that uses servers makes of its options and the environment. What it cannot use
// throws.
#pragma once

#include <string>
#include <vector>

#include "client/runtime/grpc/endpoint.h"
#include "gradkv/store.h"

namespace gradkv {

std::vector<Endpoint> NamedServers(const StoreOptions& options);
const char* NameServerList(const StoreOptions& options);  // Where they came from, for errors.

bool WantsColocation(const StoreOptions& options);
bool WantsHostSum(const StoreOptions& options, bool hosts_run_servers);

}  // namespace gradkv
