#include "client/store/identity.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <string_view>
#include <tuple>

#include "common/core/error.h"
#include "common/core/limits.h"
#include "common/core/text.h"

namespace gradkv {
namespace {

using Names = std::array<const char*, 2>;  // Variables; the unused ones are null.

struct Launcher {
  const char* name;
  const char* size;
  Names rank;                      // The first that is set counts.
  bool rank_means_launched;        // Slurm gives a rank to the batch script too.
  const char* ranks_on_host;       // Null where it is not told.
  const char* hosts;               // Likewise.
  std::array<const char*, 3> run;  // Together they tell this run from others. The first is needed.
};

// The innermost launcher comes first: torchrun under srun inherits Slurm's variables.
constexpr auto kLaunchers = std::to_array<Launcher>({
    {"torch",
     "WORLD_SIZE",
     {"RANK"},
     true,
     "LOCAL_WORLD_SIZE",
     nullptr,
     {"MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"}},
    {"ompi",
     "OMPI_COMM_WORLD_SIZE",
     {"OMPI_COMM_WORLD_RANK"},
     true,
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     nullptr,
     {"PMIX_NAMESPACE"}},
    {"slurm",
     "SLURM_STEP_NUM_TASKS",
     {"SLURM_PROCID"},
     false,
     nullptr,
     "SLURM_STEP_NUM_NODES",
     {"SLURM_STEP_ID", "SLURM_JOB_ID"}},
    {"dmlc",
     "DMLC_NUM_WORKER",
     {"DMLC_RANK", "DMLC_WORKER_ID"},
     true,
     nullptr,
     nullptr,
     {"DMLC_PS_ROOT_PORT", "DMLC_PS_ROOT_URI"}},
    {"pmi", "PMI_SIZE", {"PMI_RANK"}, true, "MPI_LOCALNRANKS", nullptr, {}},
});

std::optional<int> Number(const char* variable) {
  return variable == nullptr ? std::nullopt : GetEnvInt(variable);
}

std::optional<std::string> RunName(const Launcher& launcher) {
  if (launcher.run[0] == nullptr || !GetEnv(launcher.run[0])) return std::nullopt;
  std::string parts;
  for (const char* const variable : launcher.run) {
    if (variable == nullptr) break;
    if (const auto value = GetEnv(variable)) parts.insert(0, ":" + *value);
  }
  return launcher.name + parts;
}

// Every host has a "localhost:29500", and two of them may share a server.
void AddHostIfLoopback(std::string& run) {
  const auto has = [&run](const char* address) { return run.find(address) != std::string::npos; };
  std::array<char, 65> host = {};
  if ((has(":localhost:") || has(":127.") || has(":::1:")) &&
      gethostname(host.data(), host.size() - 1) == 0) {
    run += fmt::format("@{}", host.data());
  }
}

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

std::optional<Identity> FromLauncher(const Launcher& launcher) {
  const char* const rank_name =
      launcher.rank[1] != nullptr && !GetEnv(launcher.rank[0]) && GetEnv(launcher.rank[1])
          ? launcher.rank[1]
          : launcher.rank[0];
  const std::optional<int> size = Number(launcher.size);
  if (!size && !launcher.rank_means_launched) return std::nullopt;
  const std::optional<int> rank = Number(rank_name);
  if (!size && !rank) return std::nullopt;
  if (!rank && size != 1 && std::string_view(launcher.name) == "dmlc") {
    throw Error(ErrorCode::kInvalidArgument,
                "DMLC_NUM_WORKER is set but DMLC_RANK is not, and gradkv has no scheduler to "
                "assign ranks. Set DMLC_RANK on each worker, counting from 0.");
  }
  if (!size || (!rank && size != 1)) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} is set but {} is not. Set both or neither, or pass rank and world_size.",
                    size ? launcher.size : rank_name, size ? rank_name : launcher.size);
  }

  Identity identity{rank.value_or(0), *size, RunName(launcher).value_or(""), std::nullopt};
  CheckRange(identity, rank_name, launcher.size);
  if (const int here = Number(launcher.ranks_on_host).value_or(*size); here < *size) {
    identity.spans_hosts =
        fmt::format("{} is {} and {} is {}", launcher.size, *size, launcher.ranks_on_host, here);
  }
  if (const int hosts = Number(launcher.hosts).value_or(1); hosts > 1) {
    identity.spans_hosts = fmt::format("{} is {}", launcher.hosts, hosts);
  }
  return identity;
}

Identity FindRank(const StoreOptions& options, bool across_hosts) {
  if (options.rank && options.world_size) {
    Identity identity{*options.rank, *options.world_size, "", std::nullopt};
    CheckRange(identity, "rank", "world_size");
    return identity;
  }
  if (options.rank || options.world_size) {
    throw Error(ErrorCode::kInvalidArgument, "pass rank and world_size together, or neither.");
  }
  for (const Launcher& launcher : kLaunchers) {
    if (const std::optional<Identity> identity = FromLauncher(launcher)) return *identity;
  }
  if (across_hosts && GetEnv("DMLC_ROLE")) {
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

Identity FindIdentity(const StoreOptions& options, bool across_hosts) {
  if (const std::string role = GetEnv("DMLC_ROLE").value_or("worker"); role != "worker") {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "DMLC_ROLE is {}, and only a worker makes a store. Run gradkv-server for the "
                    "server's role; there is no scheduler.",
                    Quote(role));
  }
  Identity identity = FindRank(options, across_hosts);
  identity.job = options.job.empty() ? GetEnv("GRADKV_JOB").value_or(identity.job) : options.job;
  for (const Launcher& launcher : kLaunchers) {
    if (identity.job.empty()) identity.job = RunName(launcher).value_or("");
  }
  if (across_hosts && options.job.empty() && !GetEnv("GRADKV_JOB")) AddHostIfLoopback(identity.job);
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
