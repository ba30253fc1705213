#include "client/hosts/master.h"

#include <unistd.h>

#include <array>
#include <sstream>
#include <thread>
#include <utility>

#include "client/hosts/hosted_server.h"
#include "client/hosts/interface.h"
#include "client/runtime/grpc/status.h"
#include "common/core/text.h"
#include "common/core/wait_timer.h"
#include "proto/token.h"

namespace gradkv {
namespace {

constexpr std::chrono::seconds kProbeWait{2};
constexpr std::chrono::seconds kNameWait{30};
constexpr std::chrono::milliseconds kFirstPause{5};

// In a description it stands for the master's name, which hosts may spell differently.
constexpr const char* kAnyAddress = "0.0.0.0";

std::string NamedHost(const StoreOptions& options) {
  std::string host(
      Trim(options.master.empty() ? GetEnv("MASTER_ADDR").value_or("") : options.master));
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  return host;
}

bool IsLoopback(const std::string& host) { return wire::Address{host}.loopback(); }

std::string OwnHostName() {
  std::array<char, 65> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

const std::string& FreshSecret() {
  static const std::string secret = wire::RandomHex();
  return secret;
}

Error NoWayToMeet(std::string_view lacking) {
  return MakeError(ErrorCode::kInvalidArgument,
                   "the workers cannot find each other, since {} is not set. Start them with "
                   "torchrun, or call init_process_group first, or give them all MASTER_ADDR, "
                   "MASTER_PORT and GRADKV_TOKEN. Or run gradkv-server, and set GRADKV_SERVERS.",
                   lacking);
}

}  // namespace

bool Master::MayBeElsewhere(const StoreOptions& options) {
  const std::string host = NamedHost(options);
  return !host.empty() && !IsLoopback(host) && (options.launcher_store || wire::FindToken());
}

Master::Master(const StoreOptions& options)
    : options_(options), host_(NamedHost(options)), secret_(wire::FindToken().value_or("")) {
  if (GetEnv("GRADKV_TLS_CA")) {
    throw Error(ErrorCode::kInvalidArgument,
                "GRADKV_TLS_CA is set, and servers inside workers have no TLS. Unset it, or run "
                "gradkv-server with --tls-cert and set GRADKV_SERVERS.");
  }
  const bool alone = options.world_size == 1;
  if (alone) {
    host_ = "127.0.0.1";
  } else if (!options.launcher_store) {
    if (host_.empty()) throw NoWayToMeet("MASTER_ADDR");
    const std::optional<std::string> port = GetEnv("MASTER_PORT");
    if (!port) throw NoWayToMeet("MASTER_PORT");
    fixed_port_ = wire::Address::Parse("host:" + *port, "MASTER_PORT, after a host,").port;
    if (fixed_port_ == 0) throw NoWayToMeet("a MASTER_PORT above 0");
    if (secret_.empty() && !IsLoopback(host_)) throw NoWayToMeet("GRADKV_TOKEN");
    if (secret_.empty()) secret_ = wire::MakeUserToken();
  }
  if (options.rank != 0) {
    Find();
    return;
  }
  const bool fresh = secret_.empty();
  if (fresh) secret_ = FreshSecret();
  if (host_.empty()) host_ = OwnHostName();
  const std::string description = Host();
  endpoint_ = Parse(description, {0});
  if (alone || fixed_port_ != 0) return;
  options.launcher_store("gradkv/server/" + options.job,
                         fmt::format("{} {} {}", description, OwnHostName(), fresh ? secret_ : ""));
}

// In a cluster, a host's name may come into being a little after its process.
std::string Master::AwaitRoute() const {
  for (WaitTimer timer(std::min(options_.timeout, WaitTimer::JoinWait(kNameWait)));; timer.Tick()) {
    try {
      return AddressToward(host_);
    } catch (const Error&) {
      if (timer.expired() || (options_.interrupted && options_.interrupted())) throw;
    }
    std::this_thread::sleep_for(kWaitTick);
  }
}

std::string Master::Host() {
  const int rank = options_.rank.value_or(0);
  const int port = rank == 0 ? fixed_port_ : 0;
  const std::optional<std::string> named =
      options_.world_size == 1 ? host_ : AddressOfNamedInterface();
  std::string own = named ? *named : AwaitRoute();

  // On the master its name may lead to loopback, though not on the other hosts.
  if (!named && IsLoopback(own)) {
    own = options_.spans_hosts == true || !IsLoopback(host_) ? kAnyAddress : host_;
  }
  // A fixed port must be where that name leads, whatever the interface.
  const bool aside = named && port != 0 && own != host_;
  own_server_ = &HostServer(rank, {aside ? kAnyAddress : own, port}, secret_);
  return wire::Address{own, own_server_->address().port}.text();
}

Endpoint Master::Parse(const std::string& description, std::vector<int> ranks) const {
  wire::Address address = wire::Address::Parse(description, "a worker's server");
  if (address.host == kAnyAddress) address.host = host_;
  return {.address = std::move(address), .ranks = std::move(ranks), .secret = secret_};
}

// After a restart the launcher's store may still hold the last run's server, so it is read again
// until one answers.
void Master::Find() {
  const bool has_token = !secret_.empty();
  const std::string named = host_;
  const auto describe = [&]() -> std::string {
    if (fixed_port_ != 0) return wire::Address{host_, fixed_port_}.text();
    std::string description;
    std::string name;
    std::string secret;
    std::istringstream(options_.launcher_store("gradkv/server/" + options_.job, "")) >>
        description >> name >> secret;
    if (named.empty()) host_ = name;
    if (has_token && !secret.empty()) {  // Anyone may have read or written that one.
      throw MakeError(ErrorCode::kInvalidArgument,
                      "rank {} has a token, and rank 0 has none. Set GRADKV_TOKEN on every rank.",
                      options_.rank.value_or(0));
    }
    if (!has_token) secret_ = secret;
    return description;
  };

  std::string cause = fmt::format(
      "it has not made its store, or the launcher's store at {}:{} cannot be reached. Make it on "
      "every rank, and check MASTER_ADDR and MASTER_PORT.",
      Printable(named), Printable(GetEnv("MASTER_PORT").value_or("")));
  WaitTimer timer(options_.timeout);
  for (auto pause = kFirstPause;; pause = std::min(2 * pause, kWaitTick)) {
    try {
      if (const std::string description = describe(); !description.empty()) {
        endpoint_ = Parse(description, {0});
        FetchStatus(endpoint_, std::min<WaitTimer::Seconds>(kProbeWait, options_.timeout));
        return;
      }
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnavailable || !endpoint_.in_worker()) throw;
      cause = error.what();
    }
    timer.Tick();
    if (timer.expired()) {
      throw MakeError(ErrorCode::kDeadlineExceeded,
                      "rank {} waited for rank 0 until its timeout of {:g} s: {}",
                      options_.rank.value_or(0), options_.timeout.count(), cause);
    }
    if (options_.interrupted && options_.interrupted()) {
      throw MakeError(ErrorCode::kCancelled, "rank {} was interrupted while it waited for rank 0.",
                      options_.rank.value_or(0));
    }
    timer.WarnNowAndThen([&] { return fmt::format("rank 0 ({})", cause); });
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace gradkv
