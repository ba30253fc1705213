#include "server_factories.h"

namespace gradkv::conformance {

std::vector<Factory> ServerFactories() { return {}; }

}  // namespace gradkv::conformance
