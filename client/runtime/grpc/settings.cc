#include "client/runtime/grpc/settings.h"

#include "common/core/error.h"
#include "common/core/server_list.h"
#include "common/core/text.h"
#include "proto/contract.h"

namespace gradkv {
namespace {

// MXNet's root is a scheduler, which tells workers where the servers are. There is none here, so
// the root can only stand for a lone server.
std::optional<std::string> DmlcServer() {
  const std::optional<std::string> host = GetEnv("DMLC_PS_ROOT_URI");
  const std::optional<std::string> port = GetEnv("DMLC_PS_ROOT_PORT");
  if (!host || !port) return std::nullopt;
  if (const int count = GetEnvInt("DMLC_NUM_SERVER").value_or(1); count != 1) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "DMLC_NUM_SERVER is {}, and gradkv has no scheduler to find them. Set "
                    "GRADKV_SERVERS=host:port,host:port.",
                    count);
  }
  return *host + ":" + *port;
}

bool LauncherSharesHosts() {
  for (const char* const variable :
       {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"}) {
    if (const std::optional<int> count = GetEnvInt(variable)) return *count > 1;
  }
  return GetEnvInt("SLURM_STEP_NUM_TASKS") > GetEnvInt("SLURM_STEP_NUM_NODES");
}

std::optional<bool> GetEnvFlag(const char* variable) {
  const std::optional<std::string> text = GetEnv(variable);
  if (!text) return std::nullopt;
  const std::string word = Lower(Trim(*text));
  if (word == "1" || word == "true" || word == "on") return true;
  if (word == "0" || word == "false" || word == "off") return false;
  throw MakeError(ErrorCode::kInvalidArgument, "{} is {}. Use 0 or 1.", variable, Quote(*text));
}

}  // namespace

bool WantsColocation(const StoreOptions& options) {
  return options.colocate ? *options.colocate : GetEnvFlag("GRADKV_COLOCATE").value_or(false);
}

bool WantsHostSum(const StoreOptions& options, bool hosts_run_servers) {
  if (options.min_workers) return false;  // One lost worker would take its host's others along.
  if (options.mode == "async") {
    if (!options.host_sum.value_or(false)) return false;
    throw Error(ErrorCode::kInvalidArgument,
                "host_sum makes a host's workers wait for each other, which async mode does not. "
                "Leave one out.");
  }
  if (options.host_sum) return *options.host_sum;
  if (const std::optional<bool> wanted = GetEnvFlag("GRADKV_HOST_SUM")) return *wanted;
  return hosts_run_servers || LauncherSharesHosts();
}

const char* NameServerList(const StoreOptions& options) {
  return options.servers.empty() ? kServersVariable : "servers";
}

std::vector<Endpoint> NamedServers(const StoreOptions& options) {
  const std::vector<std::string> texts =
      options.servers.empty() ? ServersInEnvironment() : options.servers;
  if (texts.size() > wire::kMaxServers) {
    throw MakeError(ErrorCode::kResourceExhausted, "{} has {} entries, and the limit is {}.",
                    NameServerList(options), texts.size(), wire::kMaxServers);
  }
  std::vector<Endpoint> servers;
  for (const std::string& text : texts) {
    servers.push_back({wire::Address::Parse(text, NameServerList(options))});
  }
  if (const std::optional<std::string> root = servers.empty() ? DmlcServer() : std::nullopt) {
    servers.push_back({wire::Address::Parse(*root, "DMLC_PS_ROOT_URI:DMLC_PS_ROOT_PORT")});
  }
  return servers;
}

}  // namespace gradkv
