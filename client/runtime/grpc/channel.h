#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "client/runtime/grpc/endpoint.h"
#include "client/runtime/grpc/sockets.h"
#include "gradkv/error.h"

namespace grpc {
class Channel;
class Status;
}  // namespace grpc

namespace gradkv {

// Call it before any other use of gRPC. Throws in the child of a process that has used it.
void StartGrpc();

std::chrono::duration<double> Keepalive();  // GRADKV_KEEPALIVE.

// A connection of its own to one server, with the token and certificates from the environment.
class Channel {
 public:
  explicit Channel(const Endpoint& server);

  const std::shared_ptr<grpc::Channel>& get() const { return channel_; }
  const ChannelSockets& sockets() const { return sockets_; }

  // The answer to a server's challenge. Empty if there is no token to give one.
  std::string Prove(std::string_view challenge) const;

  // Says what a call's status means for its user. `reached` is whether the server had answered.
  Error Explain(const grpc::Status& status, bool reached) const;

  // True if nothing answered, as when the server has yet to start.
  static bool MayComeLater(const grpc::Status& status);

 private:
  Error ExplainWorker(const grpc::Status& status, bool reached) const;

  std::string server_;
  std::optional<int> host_rank_;  // The worker that it runs in.
  std::optional<std::string> token_;
  std::chrono::duration<double> keepalive_;
  bool tls_;
  ChannelSockets sockets_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace gradkv
