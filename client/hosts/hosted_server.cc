#include "client/hosts/hosted_server.h"

#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "client/runtime/grpc/channel.h"

namespace gradkv {
namespace {

struct Hosted {
  explicit Hosted(server::ServerOptions options) : server(Watched(std::move(options))) {}

  server::ServerOptions Watched(server::ServerOptions options) const {
    options.on_socket = sockets.Watcher();
    return options;
  }

  ChannelSockets sockets;
  server::Server server;
};

}  // namespace

const server::Server& HostServer(int rank, const wire::Address& listen, const std::string& secret) {
  StartGrpc();
  static std::mutex mu;
  static auto* const running =
      new std::map<std::tuple<int, std::string, std::string>, std::unique_ptr<Hosted>>;
  const std::scoped_lock lock(mu);
  std::unique_ptr<Hosted>& hosted = (*running)[{rank, listen.text(), secret}];
  if (!hosted) {
    server::ServerOptions options;
    options.listen = listen;
    options.max_jobs = std::numeric_limits<int>::max();
    options.keepalive = Keepalive();
    options.token = secret;
    options.in_worker = true;
    hosted = std::make_unique<Hosted>(std::move(options));
  }
  return hosted->server;
}

}  // namespace gradkv
