// What `distributed` makes of its options and the environment. What it cannot use throws.
#pragma once

#include <string>
#include <vector>

#include "gradkv/store.h"
#include "proto/access.h"

namespace gradkv {

std::vector<wire::Address> FindServers(const StoreOptions& options);
const char* NameServerList(const StoreOptions& options);  // Where they came from, for errors.

// Equal for the workers that will sum through shared memory. Empty for one that sends alone.
std::string FindHost(const StoreOptions& options);

}  // namespace gradkv
