#include "server/server.h"

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/core/thread.h"
#include "common/trace/trace.h"
#include "gradkv/v1/store.grpc.pb.h"
#include "proto/completion.h"
#include "proto/transport.h"
#include "server/connection.h"
#include "server/sockets.h"

namespace gradkv::server {
namespace {

constexpr std::chrono::milliseconds kTick{100};
constexpr std::chrono::seconds kStopWait{5};

std::shared_ptr<grpc::ServerCredentials> Credentials(const std::optional<Tls>& tls) {
  if (!tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      tls->client_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                             : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls->client_ca;
  options.pem_key_cert_pairs.push_back({tls->key, tls->certificate});
  return grpc::SslServerCredentials(options);
}

class Transport final : public grpc::ServerBuilderOption {
 public:
  explicit Transport(const ServerOptions& options)
      : address_(options.listen), keepalive_(options.keepalive), on_socket_(options.on_socket) {}

  void UpdateArguments(grpc::ChannelArguments* arguments) override {
    wire::SetUpTransport(*arguments, address_, keepalive_, on_socket_);
  }
  void UpdatePlugins(
      std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* /*plugins*/) override {}

 private:
  wire::Address address_;
  std::chrono::duration<double> keepalive_;
  std::function<void(int)> on_socket_;
};

}  // namespace

class Server::Impl {
 public:
  explicit Impl(const ServerOptions& options)
      : address_(options.listen),
        jobs_(options.memory_limit, options.max_jobs, options.in_worker),
        token_(options.token) {
    CheckAddress(address_);
    Listen(options);
    try {
      trace::Track* const track =
          options.in_worker ? trace::OpenServerTrack(address_.text()) : nullptr;
      for (int i = 0; i < options.threads; ++i) {
        threads_.push_back(StartThread([this, track] {
          const trace::Scope scope(track);
          wire::Serve(*queue_);
        }));
      }
      ticker_ = StartThread([this](const std::stop_token& stop) { Tick(stop); });
    } catch (const Error&) {
      Stop();
      throw;
    }
    AcceptNext();
  }

  ~Impl() { Stop(); }

  const wire::Address& address() const { return address_; }
  Jobs& jobs() { return jobs_; }

 private:
  void Listen(const ServerOptions& options) {
    wire::PrepareProcess();
    if (!options.in_worker) grpc::EnableDefaultHealthCheckService(true);
    grpc::ServerBuilder builder;
    builder.SetOption(std::make_unique<Transport>(options));
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Or two servers share one port.
    for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP}) {
      builder.SetCompressionAlgorithmSupportStatus(algorithm, false);  // It overrides the argument.
    }
    builder.AddListeningPort(address_.text(), Credentials(options.tls), &address_.port);
    builder.RegisterService(&service_);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_) {
      if (auto* const health = server_->GetHealthCheckService()) {
        health->SetServingStatus(v1::Store::service_full_name(), true);
      }
      return;
    }
    queue_->Shutdown();
    wire::Serve(*queue_);
    throw MakeError(ErrorCode::kInvalidArgument, "cannot listen on {}{}", options.listen.text(),
                    options.tls ? " with TLS. Give --tls-cert a PEM certificate, --tls-key its "
                                  "unencrypted PEM key, and --tls-client-ca PEM certificates."
                                : ". GRPC_VERBOSITY=debug shows why.");
  }

  void AcceptNext() {
    const auto connection = std::make_shared<Connection>(jobs_, token_);
    service_.RequestExchange(&connection->context(), &connection->stream(), queue_.get(),
                             queue_.get(), wire::Then([this, connection](bool ok) {
                               if (ok) OnAccept(connection);
                             }));
  }

  void OnAccept(const std::shared_ptr<Connection>& connection) {
    AcceptNext();
    {
      const std::scoped_lock lock(mu_);
      connections_.push_back(connection);
    }
    connection->Start();
  }

  std::vector<std::shared_ptr<Connection>> Connections() {
    const std::scoped_lock lock(mu_);
    std::erase_if(connections_, [](const auto& connection) { return connection.expired(); });
    std::vector<std::shared_ptr<Connection>> open;
    for (const auto& held : connections_) {
      if (auto connection = held.lock()) open.push_back(std::move(connection));
    }
    return open;
  }

  void Tick(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::this_thread::sleep_for(kTick);
      jobs_.Tick();
      for (const auto& connection : Connections()) connection->CancelIfOverdue();
    }
  }

  // The queue may be shut down only once no stream can begin another operation.
  void Stop() {
    if (auto* const health = server_->GetHealthCheckService()) health->Shutdown();
    jobs_.Stop();
    server_->Shutdown(std::chrono::system_clock::now() + kStopWait);
    ticker_ = {};  // It has cut off whoever would have held that up.
    queue_->Shutdown();
    wire::Serve(*queue_);
    threads_.clear();
  }

  wire::Address address_;
  Jobs jobs_;
  const std::optional<std::string> token_;
  v1::Store::WithRawMethod_Exchange<v1::Store::Service> service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::mutex mu_;
  std::vector<std::weak_ptr<Connection>> connections_;
  std::vector<std::jthread> threads_;
  std::jthread ticker_;
};

Server::Server(const ServerOptions& options) : impl_(std::make_unique<Impl>(options)) {}

Server::~Server() = default;

wire::Address Server::address() const { return impl_->address(); }

v1::StatusReply Server::Status() const { return impl_->jobs().Status(); }

std::shared_ptr<Attempt> Server::Find(std::uint64_t attempt) const {
  return impl_->jobs().Find(attempt);
}

}  // namespace gradkv::server
