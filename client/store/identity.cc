#include "client/store/identity.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <tuple>

#include "client/store/launchers.h"
#include "common/core/error.h"
#include "common/core/limits.h"
#include "common/core/text.h"

namespace gradkv {
namespace {

// Every host has a "localhost:29500", and two of them may share a server.
void AddHostIfLoopback(std::string& run) {
  const auto has = [&run](const char* address) { return run.find(address) != std::string::npos; };
  std::array<char, 65> host = {};
  if ((has(":localhost:") || has(":127.") || has(":::1:")) &&
      gethostname(host.data(), host.size() - 1) == 0) {
    run += fmt::format("@{}", host.data());
  }
}

Identity FindRank(const StoreOptions& options, bool on_servers, bool local) {
  if (options.rank && options.world_size) {
    const Identity identity{*options.rank, *options.world_size, "", std::nullopt};
    CheckRange(identity, "rank", "world_size");
    Identity launched = identity;
    AskLaunchersAboutHosts(launched);
    // To `local`, numbers that are given by hand say that the ranks share a host.
    const bool whole_job = !local && (launched.spans_hosts || options.launcher_store);
    return options.process_group || whole_job ? launched : identity;
  }
  if (options.rank || options.world_size) {
    throw Error(ErrorCode::kInvalidArgument, "pass rank and world_size together, or neither.");
  }
  if (const std::optional<Identity> identity = IdentityFromLauncher()) return *identity;
  if (on_servers && GetEnv("DMLC_ROLE")) {
    throw Error(ErrorCode::kInvalidArgument,
                "DMLC_ROLE is worker, but nothing gives the number of workers, so each would train "
                "alone. Set DMLC_NUM_WORKER and DMLC_RANK, or pass rank and world_size.");
  }
  return {};
}

struct StoreCounts {
  pid_t pid = getpid();
  std::mutex mu;
  std::map<std::tuple<std::string, int>, int> by_job_and_rank;
};

// A forked child is a new worker, and may have caught its parent's lock held.
StoreCounts& Counts() {
  static std::atomic<StoreCounts*> current = new StoreCounts;
  StoreCounts* counts = current;
  if (counts->pid != getpid()) current.compare_exchange_strong(counts, new StoreCounts);
  return *current;
}

}  // namespace

void CheckRange(const Identity& identity, const char* rank_name, const char* size_name) {
  if (identity.world_size > kMaxWorkers) {
    throw MakeError(ErrorCode::kResourceExhausted, "{} is {}, and the limit is {} workers.",
                    size_name, identity.world_size, kMaxWorkers);
  }
  if (identity.world_size < 1) {
    throw MakeError(ErrorCode::kInvalidArgument, "{} is {}, but must be at least 1.", size_name,
                    identity.world_size);
  }
  if (identity.rank < 0 || identity.rank >= identity.world_size) {
    throw MakeError(ErrorCode::kInvalidArgument, "{} is {}, but must be 0 to {} as {} is {}.",
                    rank_name, identity.rank, identity.world_size - 1, size_name,
                    identity.world_size);
  }
}

Identity FindIdentity(const StoreOptions& options, bool on_servers, bool local) {
  if (const std::string role = GetEnv("DMLC_ROLE").value_or("worker"); role != "worker") {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "DMLC_ROLE is {}, and only a worker makes a store. Run gradkv-server for the "
                    "server's role; there is no scheduler.",
                    Quote(role));
  }
  Identity identity = FindRank(options, on_servers, local);
  identity.job = options.job.empty() ? GetEnv("GRADKV_JOB").value_or(identity.job) : options.job;
  if (identity.job.empty()) identity.job = LauncherRunName();
  if (on_servers && options.job.empty() && !GetEnv("GRADKV_JOB")) AddHostIfLoopback(identity.job);
  if (identity.job.empty() && identity.world_size > 1) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} workers need a job name to find each other. Pass job, set GRADKV_JOB, or "
                    "start them with torchrun, Open MPI's mpirun or srun.",
                    identity.world_size);
  }
  return identity;
}

std::string NextStoreName(const Identity& identity) {
  StoreCounts& counts = Counts();
  const std::scoped_lock lock(counts.mu);
  return std::to_string(counts.by_job_and_rank[{identity.job, identity.rank}]);
}

void CountStore(const Identity& identity) {
  StoreCounts& counts = Counts();
  const std::scoped_lock lock(counts.mu);
  ++counts.by_job_and_rank[{identity.job, identity.rank}];
}

}  // namespace gradkv
