#include <vector>

#include "factory.h"

namespace gradkv::conformance {
namespace {

Store Local(const StoreOptions& options) { return Store::Create("local", options); }

Factory Emulated(const std::string& type, int workers, int devices, bool processes = false) {
  const auto names = [devices](int rank) {
    std::vector<std::string> own;
    for (int i = 0; i < devices; ++i) own.push_back("emu:" + std::to_string((rank * devices) + i));
    return own;
  };
  Factory factory{.name = type + "_emu_" + std::to_string(workers) + "x" + std::to_string(devices),
                  .workers = workers,
                  .devices = devices,
                  .processes = processes,
                  .rank_order = type == "local",
                  .create = [=](StoreOptions options) {
                    options.devices = names(*options.rank);
                    return Store::Create(type, options);
                  }};
  if (type != "local") factory.places = names;
  return factory;
}

}  // namespace

// A backend joins the suite with a line here.
std::vector<Factory> Factories() {
  return {
      {.name = "local_1", .create = Local},
      {.name = "local_1x3", .devices = 3, .create = Local},
      {.name = "local_2_processes", .workers = 2, .processes = true, .create = Local},
      {.name = "local_3", .workers = 3, .create = Local},
      {.name = "local_2x2", .workers = 2, .devices = 2, .create = Local},
      Emulated("local", 2, 2),
      Emulated("device", 1, 1),
      Emulated("device", 1, 3),
      Emulated("device", 2, 1, true),
      Emulated("device", 3, 2),
  };
}

}  // namespace gradkv::conformance
