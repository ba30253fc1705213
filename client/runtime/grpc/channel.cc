#include "client/runtime/grpc/channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "common/core/error.h"
#include "common/core/text.h"
#include "proto/contract.h"
#include "proto/convert.h"
#include "proto/token.h"
#include "proto/transport.h"

namespace gradkv {
namespace {

std::string ReadPem(const char* variable) {
  const std::optional<std::string> path = GetEnv(variable);
  if (!path) return {};
  std::string text = wire::ReadSecret(*path, variable);
  if (text.find("-----BEGIN ") != std::string::npos) return text;
  throw MakeError(
      ErrorCode::kInvalidArgument,
      "{} names {}, which is not a PEM file. `openssl x509` and `openssl pkey` convert.", variable,
      Quote(*path));
}

std::shared_ptr<grpc::ChannelCredentials> Credentials() {
  const grpc::SslCredentialsOptions tls = {ReadPem("GRADKV_TLS_CA"), ReadPem("GRADKV_TLS_KEY"),
                                           ReadPem("GRADKV_TLS_CERT")};
  if (tls.pem_private_key.empty() != tls.pem_cert_chain.empty() ||
      (tls.pem_root_certs.empty() && !tls.pem_cert_chain.empty())) {
    throw Error(
        ErrorCode::kInvalidArgument,
        "mutual TLS needs GRADKV_TLS_CA, GRADKV_TLS_CERT and GRADKV_TLS_KEY. Set all three.");
  }
  return tls.pem_root_certs.empty() ? grpc::InsecureChannelCredentials()
                                    : grpc::SslCredentials(tls);
}

bool Mentions(const grpc::Status& status, std::string_view phrase) {
  return Lower(status.error_message()).find(phrase) != std::string::npos;
}

// gRPC wraps a cause in "failed to connect to all addresses; last error: UNKNOWN: ", and
// then repeats the address, as "ipv4:127.0.0.1:29600: ".
std::string CauseOf(const grpc::Status& status) {
  std::string cause = status.error_message();
  if (const std::size_t last = cause.find("last error: "); last != std::string::npos) {
    cause.erase(0, cause.find(": ", last + 12) + 2);
  }
  if (const std::size_t end = cause.find(": ");
      end != std::string::npos && (cause.starts_with("ipv4:") || cause.starts_with("ipv6:"))) {
    cause.erase(0, end + 2);
  }
  return Printable(cause.substr(0, wire::kMaxFailureBytes));
}

}  // namespace

void StartGrpc() {
  static const pid_t owner = [] {
    wire::PrepareProcess();
    return getpid();
  }();
  if (getpid() == owner) return;
  throw Error(ErrorCode::kFailedPrecondition,
              "this process was forked from one that had used servers, and gRPC does not survive a "
              R"(fork. Start workers with the "spawn" method, or fork before making any store.)");
}

std::chrono::duration<double> Keepalive() {
  const std::optional<std::string> text = GetEnv("GRADKV_KEEPALIVE");
  return text ? wire::ParseKeepalive(*text, "GRADKV_KEEPALIVE") : wire::kDefaultKeepalive;
}

Channel::Channel(const Endpoint& server)
    : server_("server " + server.address.text()),
      host_rank_(server.in_worker() ? std::optional(server.ranks.front()) : std::nullopt),
      token_(server.secret ? server.secret : wire::FindToken()),
      keepalive_(Keepalive()),
      tls_(GetEnv("GRADKV_TLS_CA")) {
  StartGrpc();
  grpc::ChannelArguments arguments;
  wire::SetUpTransport(arguments, server.address, keepalive_, sockets_.Watcher());
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);  // Gradients are not for the web proxy.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);     // It would hold on to what was sent.
  channel_ = grpc::CreateCustomChannel(
      "dns:///" + server.address.text(),
      server.secret ? grpc::InsecureChannelCredentials() : Credentials(), arguments);
}

// The user's own token is looked for only now, since a server that starts late may just have made
// it.
std::string Channel::Prove(std::string_view challenge) const {
  const std::optional<std::string> token = token_ ? token_ : wire::FindUserToken();
  return token ? wire::Prove(*token, challenge) : "";
}

// gRPC 1.51 looks at errno too late after connect, and now and then finds a stray ENOENT there.
bool Channel::MayComeLater(const grpc::Status& status) {
  constexpr std::array kSigns = {"refused",   "dns resolution", "no route",    "unreachable",
                                 "timed out", "timeout",        "no such file"};
  return status.error_code() == grpc::UNAVAILABLE &&
         std::ranges::any_of(kSigns, [&](const char* sign) { return Mentions(status, sign); });
}

Error Channel::ExplainWorker(const grpc::Status& status, bool reached) const {
  const int rank = host_rank_.value_or(0);
  if (status.error_code() == grpc::UNAUTHENTICATED) {
    return MakeError(ErrorCode::kPermissionDenied,
                     "rank {}'s {} refused the connection: {}. Give every rank the same "
                     "GRADKV_TOKEN, and each job its own MASTER_PORT.",
                     rank, server_, CauseOf(status));
  }
  if (reached) {
    return MakeError(ErrorCode::kUnavailable,
                     "rank {} died, froze or was cut off: lost its {} ({}). See its log, or its "
                     "kernel's for an out-of-memory kill, then restart the job.",
                     rank, server_, CauseOf(status));
  }
  return MakeError(ErrorCode::kUnavailable, "cannot reach rank {}'s {}: {}. {}", rank, server_,
                   CauseOf(status), kHowToReachWorker);
}

Error Channel::Explain(const grpc::Status& status, bool reached) const {
  const grpc::StatusCode code = status.error_code();
  if (status.error_details() == wire::kOwnStatus) {
    return {wire::DecodeCode(code), Printable(status.error_message())};
  }
  const std::string cause = CauseOf(status);
  if (code == grpc::INVALID_ARGUMENT || code == grpc::FAILED_PRECONDITION ||
      code == grpc::RESOURCE_EXHAUSTED) {
    return MakeError(wire::DecodeCode(code), "{} turned this worker away: {}", server_, cause);
  }
  if (host_rank_) return ExplainWorker(status, reached);
  if (code == grpc::UNAUTHENTICATED) {
    return MakeError(
        ErrorCode::kPermissionDenied,
        "{} refused the connection: {}. Put the server's in GRADKV_TOKEN, or in a file "
        "that GRADKV_TOKEN_FILE names. A server that was given none has it in its user's "
        "~/.config/gradkv/token.",
        server_, cause);
  }
  if (reached && (Mentions(status, "keepalive") || Mentions(status, "timed out"))) {
    return MakeError(
        ErrorCode::kUnavailable,
        "lost {}: it stopped answering, so it is frozen or cut off. Check its host and "
        "the network, then restart the job. GRADKV_KEEPALIVE allows it {:g} s.",
        server_, keepalive_.count());
  }
  if (reached) {
    return MakeError(ErrorCode::kUnavailable,
                     "lost {}: the connection closed ({}), so it died or gave this worker up. See "
                     "its log, then restart the job.",
                     server_, cause);
  }
  if (MayComeLater(status)) {
    return MakeError(
        ErrorCode::kUnavailable,
        "cannot reach {}: {}. Start gradkv-server there, and check its --listen address "
        "and any firewall.",
        server_, cause);
  }
  return MakeError(ErrorCode::kUnavailable,
                   "cannot talk to {}: {}. Check that it is a gradkv-server, and {}.", server_,
                   cause,
                   tls_ ? "that it uses TLS with a certificate for that address, signed by "
                          "GRADKV_TLS_CA; for mutual TLS set GRADKV_TLS_CERT and GRADKV_TLS_KEY"
                        : "set GRADKV_TLS_CA if it uses TLS");
}

}  // namespace gradkv
