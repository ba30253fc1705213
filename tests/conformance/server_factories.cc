#include "server_factories.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "client/runtime/grpc/status.h"
#include "gpu_factories.h"
#include "server_process.h"

namespace gradkv::conformance {
namespace {

using namespace std::chrono_literals;

std::vector<std::string> StartServers(int count, std::optional<std::size_t> last_limit) {
  // They serve test after test, so what a failed job leaves behind meets the next one.
  static std::map<std::pair<int, std::vector<std::string>>, ServerProcess> running;
  std::erase_if(running, [](const auto& entry) {
    const std::optional<int> ending = entry.second.Ending();
    if (ending) ADD_FAILURE() << "an earlier job ended a server, with status or signal " << *ending;
    return ending.has_value();
  });
  std::vector<std::string> addresses;
  for (int index = 0; index < count; ++index) {
    std::vector<std::string> flags;
    if (last_limit && index == count - 1) flags = {"--memory-limit", std::to_string(*last_limit)};
    addresses.push_back(running.try_emplace({index, flags}, flags).first->second.address());
  }
  return addresses;
}

std::vector<MemoryUsage> ServerMemory(const StoreOptions& options) {
  std::vector<MemoryUsage> usages;
  for (const std::string& address : options.servers) {
    const v1::StatusReply status = FetchStatus(wire::Address::Parse(address, "a server"), 30s);
    const auto job = std::ranges::find(status.jobs(), options.job, &v1::StatusReply::Job::job);
    if (job == status.jobs().end()) throw std::runtime_error(address + " does not list the job");
    const v1::StatusReply::Memory& memory = job->memory();
    usages.push_back({.place = address,
                      .weights = memory.weights(),
                      .gradients = memory.gradients(),
                      .optimizer_state = memory.optimizer_state(),
                      .staging = memory.staging(),
                      .cached = memory.cached(),
                      .total = memory.total(),
                      .peak = memory.peak()});
  }
  return usages;
}

Factory OnHost(int workers, int devices) {
  const auto create = [](const StoreOptions& options) {
    return Store::Create("distributed", options);
  };
  return {.name = {}, .workers = workers, .devices = devices, .create = create};
}

// Each `per_host` ranks in a row pass for a host, and sum there first if they are several.
// Ranks are processes, so that the suite's own never starts gRPC and can still fork.
Factory Served(const std::string& name, Factory factory, int servers, int per_host = 1) {
  factory.name = "distributed_" + name + "_on_" + std::to_string(servers);
  factory.processes = true;
  factory.servers = servers;
  factory.per_host = per_host;
  factory.start_servers = std::bind_front(StartServers, servers);
  factory.server_memory = ServerMemory;
  factory.create = [per_host, create = factory.create](StoreOptions options) {
    options.host_sum = per_host > 1;
    const std::string host = std::to_string(options.rank.value_or(0) / per_host);
    if (const char* const set = std::getenv("GROUP_RANK"); set == nullptr || set != host) {
      setenv("GROUP_RANK", host.c_str(), 1);  // Once: a second store comes when threads run.
    }
    return create(options);
  };
  return factory;
}

Factory Scattering(Factory factory) {
  factory.scatters = true;
  return factory;
}

}  // namespace

std::vector<Factory> ServerFactories() {
  return {
      Served("1x3", OnHost(1, 3), 1),
      Served("2x1", OnHost(2, 1), 2),
      Served("3x1", OnHost(3, 1), 3),
      Served("two_hosts_3x1", OnHost(3, 1), 2, /*per_host=*/2),
      Served("one_host_emu_2x2", OnEmulated("distributed", 2, 2), 2, /*per_host=*/2),
      Served("gpu_2x1", OnCuda("distributed", 2, 1, /*share_one_gpu=*/true), 2),
      Scattering(Served("gpu_ring_2x1", OnCuda("distributed", 2, 1), 2, /*per_host=*/2)),
  };
}

}  // namespace gradkv::conformance
