#include "client/store/launchers.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>
#include <string_view>
#include <vector>

#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv {
namespace {

struct Launcher {
  std::string_view name;
  const char* size;
  const char* rank;
  bool rank_means_launched;        // Slurm gives a rank to the batch script too.
  const char* ranks_on_host;       // Null where it is not told.
  const char* hosts;               // Likewise.
  std::array<const char*, 3> run;  // Together they tell this run from others. The first is needed.
};

// In the order in which they usually nest, the innermost first.
constexpr auto kLaunchers = std::to_array<Launcher>({
    {"torch",
     "WORLD_SIZE",
     "RANK",
     true,
     "LOCAL_WORLD_SIZE",
     nullptr,
     {"MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"}},
    {"ompi",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_RANK",
     true,
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     nullptr,
     {"PMIX_NAMESPACE"}},
    {"pmi", "PMI_SIZE", "PMI_RANK", true, "MPI_LOCALNRANKS", nullptr, {}},
    {"slurm",
     "SLURM_STEP_NUM_TASKS",
     "SLURM_PROCID",
     false,
     nullptr,
     "SLURM_STEP_NUM_NODES",
     {"SLURM_STEP_ID", "SLURM_JOB_ID"}},
    {"dmlc",
     "DMLC_NUM_WORKER",
     "DMLC_RANK",
     true,
     nullptr,
     nullptr,
     {"DMLC_PS_ROOT_PORT", "DMLC_PS_ROOT_URI"}},
});

// Lightning sets no RANK, and on its first node that is LOCAL_RANK.
const char* RankVariable(const Launcher& launcher) {
  if (GetEnv(launcher.rank)) return launcher.rank;
  if (launcher.name == "dmlc" && GetEnv("DMLC_WORKER_ID")) return "DMLC_WORKER_ID";
  const bool lightning = launcher.name == "torch" && GetEnv(launcher.size) &&
                         GetEnv("LOCAL_RANK") && GetEnv("NODE_RANK") == "0";
  return lightning ? "LOCAL_RANK" : launcher.rank;
}

// A launcher that has set a rank or a size. They stay text until it is known to be the one.
struct Claim {
  const Launcher* launcher;
  const char* rank_variable;
  std::string rank;
  std::string size;

  std::vector<std::string> Assignments() const {
    std::vector<std::string> assignments;
    for (const char* const variable : {rank_variable, launcher->size}) {
      if (const auto value = GetEnv(variable)) assignments.push_back(variable + ('=' + *value));
    }
    return assignments;
  }
};

std::vector<Claim> Claims() {
  std::vector<Claim> claims;
  for (const Launcher& launcher : kLaunchers) {
    const char* const variable = RankVariable(launcher);
    const std::optional<std::string> size = GetEnv(launcher.size);
    const std::optional<std::string> rank = GetEnv(variable);
    if (!size && !(rank && launcher.rank_means_launched)) continue;
    claims.push_back({&launcher, variable, std::string(Trim(rank.value_or("0"))),
                      std::string(Trim(size.value_or("")))});
  }
  return claims;
}

// The variables that a process was started with. None if it is another user's.
std::set<std::string> EnvironmentOf(pid_t process) {
  std::ifstream file(fmt::format("/proc/{}/environ", process));
  std::set<std::string> assignments;
  for (std::string each; std::getline(file, each, '\0');) assignments.insert(each);
  return assignments;
}

pid_t ParentOf(pid_t process) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("PPid:")) return std::stoi(line.substr(5));
  }
  return 0;
}

// Those that were set last: the nearest ancestor that lacks some claims has them from the others.
std::vector<Claim> Innermost(const std::vector<Claim>& claims) {
  for (pid_t process = getpid(); process > 0; process = ParentOf(process)) {
    const std::set<std::string> given = EnvironmentOf(process);
    std::vector<Claim> later = claims;
    std::erase_if(later, [&](const Claim& claim) {
      return std::ranges::all_of(claim.Assignments(),
                                 [&](const std::string& each) { return given.contains(each); });
    });
    if (!later.empty()) return later;
  }
  return claims;
}

std::string RunName(const Launcher& launcher) {
  if (launcher.run[0] == nullptr || !GetEnv(launcher.run[0])) return {};
  std::string parts;
  for (const char* const variable : launcher.run) {
    if (variable == nullptr) break;
    if (const auto value = GetEnv(variable)) parts.insert(0, ":" + *value);
  }
  return std::string(launcher.name) + parts;
}

std::optional<std::string> SpansHosts(const Launcher& launcher, int size) {
  const auto number = [](const char* variable) {
    return variable == nullptr ? std::nullopt : GetEnvInt(variable);
  };
  if (const int hosts = number(launcher.hosts).value_or(1); hosts > 1) {
    return fmt::format("{} is {}", launcher.hosts, hosts);
  }
  const int here = number(launcher.ranks_on_host).value_or(size);
  if (here >= size) return std::nullopt;
  return fmt::format("{} is {} and {} is {}", launcher.size, size, launcher.ranks_on_host, here);
}

Identity Parse(const Claim& claim) {
  const Launcher& launcher = *claim.launcher;
  const std::optional<int> size = GetEnvInt(launcher.size);
  const std::optional<int> rank = GetEnvInt(claim.rank_variable);
  if (!rank && size != 1 && launcher.name == "dmlc") {
    throw Error(ErrorCode::kInvalidArgument,
                "DMLC_NUM_WORKER is set but DMLC_RANK is not, and gradkv has no scheduler to "
                "assign ranks. Set DMLC_RANK on each worker, counting from 0.");
  }
  if (!size || (!rank && size != 1)) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} is set but {} is not. Set both or neither, call init_process_group first, "
                    "or pass rank and world_size.",
                    size ? launcher.size : claim.rank_variable,
                    size ? claim.rank_variable : launcher.size);
  }
  const Identity identity{rank.value_or(0), *size, RunName(launcher), std::nullopt};
  CheckRange(identity, claim.rank_variable, launcher.size);
  return identity;
}

}  // namespace

std::optional<Identity> IdentityFromLauncher() {
  std::vector<Claim> claims = Claims();
  if (claims.empty()) return std::nullopt;
  const std::vector<Claim> inner = claims.size() > 1 ? Innermost(claims) : claims;
  // The usual order decides the rest, since a wrong guess of several workers cannot go unnoticed.
  Identity identity = Parse(inner.front());
  AskLaunchersAboutHosts(identity);
  if (identity.world_size > 1) return identity;

  // Without torchrun, WORLD_SIZE=1 may be no more than a script's default.
  if (inner.front().launcher->name != "torch" || GetEnv("TORCHELASTIC_RUN_ID")) claims = inner;
  const auto other = std::ranges::find_if(claims, [](const Claim& c) { return c.size != "1"; });
  if (other == claims.end()) return identity;
  throw MakeError(ErrorCode::kInvalidArgument,
                  "two launchers disagree, and either may be meant: {} is 1, and {} is {}. Unset "
                  "the variables of one, or pass rank and world_size.",
                  inner.front().launcher->size, other->launcher->size, Quote(other->size));
}

void AskLaunchersAboutHosts(Identity& identity) {
  const auto is_set = [](const char* variable) { return variable != nullptr && GetEnv(variable); };
  identity.on_one_host = identity.world_size == 1;
  for (const Claim& claim : Claims()) {
    if (claim.rank != std::to_string(identity.rank) ||
        claim.size != std::to_string(identity.world_size)) {
      continue;
    }
    identity.spans_hosts = SpansHosts(*claim.launcher, identity.world_size);
    if (identity.spans_hosts) break;
    identity.on_one_host |= is_set(claim.launcher->hosts) || is_set(claim.launcher->ranks_on_host);
  }
}

std::string LauncherRunName() {
  for (const Launcher& launcher : kLaunchers) {
    if (std::string name = RunName(launcher); !name.empty()) return name;
  }
  return {};
}

}  // namespace gradkv
