#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "client/runtime/grpc/endpoint.h"
#include "gradkv/optimizer.h"
#include "gradkv/v1/store.pb.h"
#include "proto/payload.h"

namespace gradkv {

// A push or pull of one chunk, waiting to be sent.
struct OutgoingPart {
  v1::Part::Kind kind = v1::Part::KIND_PULL;
  std::uint32_t key = 0;
  std::uint64_t chunk = 0;
  std::uint64_t round = 0;
  Optimizer optimizer = {};
  v1::Part::Stage stage = v1::Part::STAGE_WHOLE;
  double carry = 0;
  bool wants_value = false;
  std::optional<std::uint64_t> weights_hash = {};
  wire::Bytes tensor = {};  // Borrowed until its result has come, or the link has been cut.
  std::uint64_t gradient_at = 0;
  std::uint64_t value_at = 0;
};

// The stream to one server. Parts wait here and not in gRPC, so that a later one of higher
// priority can still pass them. Thread-safe, and no call but Cut waits for the network.
class ServerLink {
 public:
  struct End {
    std::optional<Error> failure;
    bool may_come_later = false;  // Nothing answered at that address.
  };

  // Called on the network's thread. A message that makes `on_message` throw ends the link.
  struct Listener {
    std::function<void(v1::ServerMessage, wire::Payload)> on_message;
    std::function<void(const End&)> on_end;
  };

  virtual ~ServerLink() = default;

  virtual void Send(const v1::WorkerMessage& message, std::vector<wire::Piece> payload) = 0;

  // Parts share messages, so fewer than fill one go only at the next Flush.
  virtual void Queue(int priority, const OutgoingPart& outgoing) = 0;
  virtual void Flush() = 0;

  // True if the server has taken nothing for a while, though there is something to take.
  virtual bool Clogged() = 0;

  // Goes only after every outgoing.
  virtual void SendBehind(const v1::WorkerMessage& message) = 0;

  // Drops all that waits, and sends this and nothing more.
  virtual void SendLast(const v1::WorkerMessage& message) = 0;

  // Ends it now, and returns once the listener has heard and gRPC has let go of every tensor.
  // Not for the network's thread.
  virtual void Cut() = 0;
};

// The thread that serves a store's links. Cut them all before it goes.
class Network {
 public:
  Network();
  ~Network();

  std::shared_ptr<ServerLink> Connect(const Endpoint& server, ServerLink::Listener listener);

 private:
  struct Queue;

  std::unique_ptr<Queue> queue_;
  std::jthread thread_;
};

}  // namespace gradkv
