#include "client/hosts/hosts.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "client/hosts/hosted_coordinator.h"
#include "client/hosts/master.h"
#include "client/runtime/collectives.h"
#include "client/runtime/grpc/settings.h"
#include "common/core/host_id.h"
#include "proto/contract.h"

namespace gradkv {
namespace {

// The workers, on rank 0's server alone, while they learn where each of them is.
class Bootstrap {
 public:
  Bootstrap(const StoreOptions& options, std::string_view purpose)
      : master_(options), session_(Join(options, master_)), collectives_(*session_) {
    std::map<std::string, std::size_t> by_id;
    const std::vector<std::string> answers =
        collectives_.AllGather("create", fmt::format("{}\n{}", purpose, HostId()));
    for (int rank = 0; rank < std::ssize(answers); ++rank) {
      const auto purpose_of = [&](int of) { return answers[of].substr(0, answers[of].find('\n')); };
      if (purpose_of(rank) != purpose_of(0)) {
        throw MakeError(ErrorCode::kFailedPrecondition,
                        "ranks disagree about store {}: rank 0 makes {}, but rank {} makes {}. "
                        "Create it alike on every rank.",
                        Quote(options.name), purpose_of(0), rank, purpose_of(rank));
      }
      const std::size_t host = by_id.emplace(answers[rank], hosts_.size()).first->second;
      if (host == hosts_.size()) hosts_.emplace_back();
      hosts_[host].push_back(rank);
    }
  }

  Bootstrap(const Bootstrap&) = delete;
  Bootstrap& operator=(const Bootstrap&) = delete;
  ~Bootstrap() { session_->coordinator().Leave(); }

  std::size_t num_hosts() const { return hosts_.size(); }

  // Starts a server in each host's first worker.
  std::vector<Endpoint> StartServers() {
    const int rank = session_->coordinator().rank();
    const bool leads = std::ranges::any_of(hosts_, [rank](auto& host) { return host[0] == rank; });
    const std::vector<std::string> descriptions =
        collectives_.Agree("create", [&] { return leads ? master_.Host() : ""; });
    std::vector<Endpoint> endpoints;
    for (const std::vector<int>& ranks : hosts_) {
      endpoints.push_back(master_.Parse(descriptions[ranks.front()], ranks));
    }
    return endpoints;
  }

  // A rank that cannot reach a server has no other way to tell those that wait there for it.
  std::unique_ptr<GrpcCoordinator> JoinAll(StoreOptions options, std::vector<Endpoint> endpoints) {
    ShmCoordinator& group = session_->group();
    options.interrupted = [&group, asked = options.interrupted] {
      return group.failed() || (asked && asked());
    };
    try {
      return std::make_unique<HostedCoordinator>(options, std::move(endpoints),
                                                 master_.own_server());
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kCancelled && group.failed()) throw group.failure();
      session_->coordinator().Fail(error);
      throw;
    }
  }

 private:
  static std::shared_ptr<Session> Join(const StoreOptions& options, const Master& master) {
    StoreOptions plain{options.rank, options.world_size, options.job, options.name + "/hosts",
                       options.timeout};
    plain.host_sum = false;
    plain.interrupted = options.interrupted;
    plain.other_threads = [] { return true; };
    return std::make_shared<Session>(
        plain, std::make_unique<HostedCoordinator>(plain, std::vector{master.endpoint()},
                                                   master.own_server()));
  }

  Master master_;
  const std::shared_ptr<Session> session_;
  Collectives collectives_;
  std::vector<std::vector<int>> hosts_;  // The ranks of each.
};

// From BytePS (Jiang et al., OSDI 2020): with these shares, n workers' hosts and k spare ones all
// move the same number of bytes in a round.
void Weigh(std::vector<Endpoint>& hosted, std::vector<Endpoint>& spares) {
  const std::size_t of_spare = 2 * (hosted.size() - 1);
  const std::size_t of_host = hosted.size() - spares.size();
  const std::size_t common = std::gcd(of_spare, of_host);
  for (Endpoint& endpoint : hosted) endpoint.weight = of_host / common;
  for (Endpoint& endpoint : spares) endpoint.weight = of_spare / common;
}

void CheckCount(std::size_t servers) {
  if (servers <= wire::kMaxServers) return;
  throw MakeError(ErrorCode::kResourceExhausted,
                  "the job would have {} servers, with one on each host, and the limit is {}. Run "
                  "fewer with gradkv-server, and set GRADKV_SERVERS.",
                  servers, wire::kMaxServers);
}

}  // namespace

bool SpansHosts(const StoreOptions& options) {
  if (options.spans_hosts) return *options.spans_hosts;
  return Master::MayBeElsewhere(options) && Bootstrap(options, "a count of hosts").num_hosts() > 1;
}

std::unique_ptr<GrpcCoordinator> JoinHosts(const StoreOptions& options, std::string_view backend) {
  Bootstrap bootstrap(options, Quote(backend));
  CheckCount(bootstrap.num_hosts());
  return bootstrap.JoinAll(options, bootstrap.StartServers());
}

std::unique_ptr<GrpcCoordinator> JoinServers(const StoreOptions& options) {
  std::vector<Endpoint> spares = NamedServers(options);
  if (spares.empty() && options.colocate == false) {
    throw Error(ErrorCode::kInvalidArgument,
                "colocate is false, and no server is named. Run gradkv-server and set "
                "GRADKV_SERVERS, or leave colocate out.");
  }
  if (spares.empty()) return JoinHosts(options, "distributed");
  if (WantsColocation(options)) {
    Bootstrap bootstrap(options,
                        fmt::format(R"("distributed" with {} spare servers)", spares.size()));
    if (spares.size() < bootstrap.num_hosts()) {  // Or the spares alone are fastest.
      CheckCount(bootstrap.num_hosts() + spares.size());
      std::vector<Endpoint> endpoints = bootstrap.StartServers();
      Weigh(endpoints, spares);
      endpoints.insert(endpoints.end(), spares.begin(), spares.end());
      return bootstrap.JoinAll(options, std::move(endpoints));
    }
  }
  return std::make_unique<GrpcCoordinator>(options, std::move(spares));
}

}  // namespace gradkv
