#include <vector>

#include "factory.h"

namespace gradkv::conformance {
namespace {

Store Local(const StoreOptions& options) { return Store::Create("local", options); }

}  // namespace

// A backend joins the suite with a line here.
std::vector<Factory> Factories() {
  return {
      {.name = "local_1", .create = Local},
      {.name = "local_1x3", .devices = 3, .create = Local},
      {.name = "local_2_processes", .workers = 2, .processes = true, .create = Local},
      {.name = "local_3", .workers = 3, .create = Local},
      {.name = "local_2x2", .workers = 2, .devices = 2, .create = Local},
  };
}

}  // namespace gradkv::conformance
