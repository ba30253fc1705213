// The backends that every program has.
#include "client/backends/auto/auto_backend.h"
#include "client/backends/distributed/distributed_backend.h"
#include "client/store/registry.h"

namespace gradkv {

std::map<std::string, BackendFactory> BuiltinBackends() {
  return {{"auto", MakeAutoBackend},
          {"device", MakeDeviceBackendAnywhere},
          {"distributed", MakeDistributedBackend},
          {"local", MakeLocalOrOffloadBackend}};
}

}  // namespace gradkv
