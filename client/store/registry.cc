#include "client/store/registry.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "client/store/identity.h"
#include "common/core/error.h"
#include "common/core/log.h"
#include "common/core/server_list.h"
#include "common/core/tensor.h"
#include "common/core/text.h"
#include "common/core/wait_timer.h"
#include "common/engine/waits.h"
#include "common/trace/trace.h"

namespace gradkv {
namespace {

struct Spelling {
  std::string_view name;
  std::string_view backend;
  bool async = false;
};

// Ours, then MXNet's. MXNet matched substrings, so a typo gave a lone worker that looked healthy.
constexpr auto kSpellings = std::to_array<Spelling>({
    {"auto", "auto"},
    {"local", "local"},
    {"device", "device"},
    {"distributed", "distributed"},
    {"local_update_cpu", "local"},
    {"local_allreduce_cpu", "local"},
    {"local_allreduce_device", "device"},
    {"nccl", "device"},
    {"dist", "distributed"},
    {"dist_sync", "distributed"},
    {"dist_device", "distributed"},
    {"dist_device_sync", "distributed"},
    {"dist_sync_device", "distributed"},
    {"dist_async", "distributed", true},
    {"dist_async_device", "distributed", true},
    {"dist_device_async", "distributed", true},
});

const Spelling* FindSpelling(std::string_view name) {
  const auto* const found = std::ranges::find(kSpellings, name, &Spelling::name);
  return found == kSpellings.end() ? nullptr : found;
}

struct Registry {
  std::mutex mu;
  std::map<std::string, BackendFactory> factories = BuiltinBackends();
};

Registry& TheRegistry() {
  static Registry registry;
  return registry;
}

BackendFactory FindFactory(const std::string& backend, std::string_view as_typed) {
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mu);
  if (const auto found = registry.factories.find(backend); found != registry.factories.end()) {
    return found->second;
  }
  std::vector<std::string> choices;
  for (const auto& [name, factory] : registry.factories) choices.push_back(Quote(name));
  throw MakeError(ErrorCode::kInvalidArgument, "{} is not a backend. Use one of {}.",
                  Quote(as_typed), fmt::join(choices, ", "));
}

void CheckOptions(const StoreOptions& options) {
  CheckNameLength("job name", options.job);
  CheckNameLength("store name", options.name);
  WaitTimer::WarningInterval();  // A bad one is refused here, and not in the middle of a round.
  if (const double seconds = options.timeout.count(); !std::isfinite(seconds) || seconds <= 0) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "timeout is {}, but must be a finite number of seconds above 0.", seconds);
  }
  if (options.mode != "sync" && options.mode != "async") {
    throw MakeError(ErrorCode::kInvalidArgument, R"(mode is {}. Use "sync" or "async".)",
                    Quote(options.mode));
  }
  if (options.staleness && *options.staleness < 0) {
    throw MakeError(ErrorCode::kInvalidArgument, "staleness is {}, but must be 0 or more rounds.",
                    *options.staleness);
  }
}

bool NamesServers(const StoreOptions& options) {
  return !options.servers.empty() || !ServersInEnvironment().empty() || GetEnv("DMLC_ROLE");
}

// The backend that a spelling stands for, with the options that it implies.
std::string Choose(std::string_view type, StoreOptions& options) {
  std::string name = Lower(type);
  const Spelling* const spelling = FindSpelling(name);
  if (spelling == nullptr) return name;
  if (spelling->async || options.staleness) options.mode = "async";
  if (name != "auto" || (options.servers.empty() && ServersInEnvironment().empty())) {
    return std::string(spelling->backend);
  }
  Log().info(R"(auto chose "distributed": servers are named)");
  return "distributed";
}

}  // namespace

void RegisterBackend(std::string_view name, BackendFactory factory) {
  if (name.empty() || !factory) {
    throw Error(ErrorCode::kInvalidArgument, "a backend needs a name and a factory.");
  }
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mu);
  const std::string lower = Lower(name);
  if (FindSpelling(lower) != nullptr ||
      !registry.factories.emplace(lower, std::move(factory)).second) {
    throw MakeError(ErrorCode::kAlreadyExists, "{} is already a backend. Choose another name.",
                    Quote(name));
  }
}

void Joined::RequireLeader(int expected, std::string_view call) const {
  if (leader() != expected) backend->Fail(LeaderLost(expected, call));
}

Joined JoinBackend(std::string_view type, StoreOptions options) {
  CheckOptions(options);
  const std::string backend = Choose(type, options);
  const BackendFactory factory = FindFactory(backend, type);
  const bool on_servers = backend == "distributed" && NamesServers(options);
  if (options.min_workers && !on_servers) throw WorkersHoldShards();
  const Identity identity = FindIdentity(options, on_servers, backend == "local");
  if (identity.spans_hosts && backend == "local") {
    throw MakeError(ErrorCode::kInvalidArgument,
                    R"(the "local" backend serves one host, but this job spans several: {}. Use )"
                    R"("auto", or pass rank and world_size if the ranks do share one.)",
                    *identity.spans_hosts);
  }

  if (!options.spans_hosts && (identity.spans_hosts || identity.on_one_host)) {
    options.spans_hosts = identity.spans_hosts.has_value();
  }
  options.rank = identity.rank;
  options.world_size = identity.world_size;
  options.job = identity.job;
  // A lone worker's store joins nobody, so only one rank may make it without shifting the names.
  const bool has_peers = identity.world_size > 1;
  if (has_peers && options.name.empty()) options.name = NextStoreName(identity);
  trace::BecomeRank(identity.job, identity.rank, identity.world_size);
  Joined joined{backend,          options.mode,       identity.rank, identity.world_size,
                factory(options), options.interrupted};
  if (has_peers) CountStore(identity);
  return joined;
}

}  // namespace gradkv
