#include "server_factories.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "client/runtime/exit_hold.h"
#include "client/runtime/grpc/server_note.h"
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
  std::vector<Endpoint> servers = ReadServerNotes(getpid());
  for (const std::string& address : options.servers) {
    servers.push_back({wire::Address::Parse(address, "a server")});
  }
  for (const Endpoint& server : servers) {
    const std::string address = server.address.text();
    const v1::StatusReply status = FetchStatus(server, 30s);
    const auto job = std::ranges::find_if(status.jobs(), [&](const v1::StatusReply::Job& each) {
      return each.job() == options.job && !each.name().ends_with("/hosts");
    });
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

// Each `per_host` ranks in a row pass for a host. Ranks are processes, so that the suite's own
// never starts gRPC and can still fork.
Factory OnHosts(Factory factory, int per_host) {
  factory.processes = true;
  factory.create = [per_host, create = factory.create](const StoreOptions& options) {
    const std::string host = std::to_string(options.rank.value_or(0) / per_host);
    if (const char* const set = std::getenv("GROUP_RANK"); set == nullptr || set != host) {
      setenv("GROUP_RANK", host.c_str(), 1);  // Once: a second store comes when threads run.
      setenv("GRADKV_SOCKET_IFNAME", "lo", 1);
    }
    return create(options);
  };
  return factory;
}

// A host's ranks sum there first if they are several.
Factory Served(const std::string& name, Factory factory, int servers, int per_host = 1) {
  factory.name = "distributed_" + name + "_on_" + std::to_string(servers);
  factory.servers = servers;
  factory.per_host = per_host;
  factory.start_servers = std::bind_front(StartServers, servers);
  factory.server_memory = ServerMemory;
  factory.create = [per_host, create = factory.create](StoreOptions options) {
    options.host_sum = per_host > 1;
    return create(options);
  };
  return OnHosts(std::move(factory), per_host);
}

// A launcher's store, as files in a folder of the suite's own.
std::string AskFolder(const std::filesystem::path& folder, const std::string& key,
                      const std::string& value) {
  const std::filesystem::path file = folder / std::to_string(std::hash<std::string>()(key));
  if (!value.empty()) {
    std::ofstream(file.native() + ".new") << value;
    std::filesystem::rename(file.native() + ".new", file);
  }
  std::string held;
  std::getline(std::ifstream(file), held);
  return held;
}

// With no server but those that the ranks start.
Factory Launched(const std::string& name, Factory factory, int per_host) {
  struct Folder {
    std::filesystem::path path = testing::TempDir() + "launcher-" + std::to_string(getpid());
    ~Folder() { std::filesystem::remove_all(path); }
  };
  static const Folder folder;
  factory.name = name;
  factory.create = [create = factory.create](StoreOptions options) {
    std::filesystem::create_directories(folder.path);
    options.master = "127.0.0.1";
    options.launcher_store = std::bind_front(AskFolder, folder.path);
    options.spans_hosts = true;
    return create(options);
  };
  factory.finish = [finish = factory.finish] {
    AwaitServices(/*haste=*/false);  // A rank ends with _exit.
    finish();
  };
  return OnHosts(std::move(factory), per_host);
}

Factory Hosted(const std::string& name, Factory factory, int per_host) {
  factory.servers = (factory.workers + per_host - 1) / per_host;
  factory.per_host = per_host;
  factory.hosted = true;
  factory.server_memory = ServerMemory;
  return Launched("hosted_" + name, std::move(factory), per_host);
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
      Hosted("two_hosts_3x1", OnHost(3, 1), /*per_host=*/2),
      Launched("device_hosts_emu_4x1", OnEmulated("device", 4, 1), /*per_host=*/2),
      Launched("device_hosts_cuda_2x1", OnCuda("device", 2, 1), /*per_host=*/1),
  };
}

}  // namespace gradkv::conformance
