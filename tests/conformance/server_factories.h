// The factories of the "distributed" backend, whose shards are on real gradkv-server processes.
#pragma once

#include <vector>

#include "factory.h"

namespace gradkv::conformance {

// None in a build without gRPC.
std::vector<Factory> ServerFactories();

}  // namespace gradkv::conformance
