#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/runtime/grpc/link.h"
#include "gradkv/store.h"

namespace gradkv {

// One worker's links to all of a store's servers, from the join to the goodbye. It never
// reconnects: a server's state is in its memory alone, so a lost link fails the store. Thread-safe.
class Servers {
 public:
  // Both are called on the network's thread, and may not call back.
  struct Listener {
    std::function<void(int server, v1::ServerMessage, wire::Payload)> on_message;
    std::function<void(const Error&)> on_failure;
  };

  // Collective. Returns once every rank has joined on every server.
  Servers(const StoreOptions& options, std::vector<Endpoint> endpoints);
  ~Servers() { Leave(); }

  // Gets what has come since the join, and all that follows.
  void Listen(Listener listener);

  int size() const { return static_cast<int>(endpoints_.size()); }
  const std::vector<Endpoint>& endpoints() const { return endpoints_; }
  ServerLink& link(int server) const { return *streams_[server].link; }
  std::string address(int server) const { return endpoints_[server].address.text(); }
  std::string Name(std::span<const int> servers) const;  // "server a:1", or "servers a:1, b:2".

  std::uint64_t attempt() const { return welcome_.attempt(); }
  bool joining() const { return welcome_.joining(); }
  std::vector<int> source() const { return {welcome_.source().begin(), welcome_.source().end()}; }

  // Tells every server, and so every rank. The first cause is kept.
  void Fail(const Error& cause);
  std::optional<Error> failure() const;

  // Says goodbye unless the store has failed, and cuts the links. May be repeated.
  void Leave();

  // Says a goodbye that leaves the links open. They end once every rank has left, or one has
  // failed.
  void Depart();
  bool dismissed() const;

 private:
  struct ServerStream {
    std::shared_ptr<ServerLink> link;
    std::optional<v1::Greeting> greeting;
    std::optional<v1::Welcome> welcome;
    std::vector<int> absent;  // Ranks that have yet to join there.
    std::optional<ServerLink::End> end;
  };

  struct Early {
    int server;
    v1::ServerMessage message;
    wire::Payload payload;
  };

  class Join;

  void Connect(int server);
  void OnMessage(int server, v1::ServerMessage message, wire::Payload payload);
  void OnEnd(int server, const ServerLink::End& end);
  void FailLocked(const Error& cause);

  const std::vector<Endpoint> endpoints_;
  Network network_;
  v1::Welcome welcome_;  // The first server's.

  mutable std::mutex mu_;
  std::condition_variable changed_;
  std::vector<ServerStream> streams_;
  std::optional<Listener> listener_;
  std::vector<Early> early_;
  std::optional<Error> failure_;
  bool departed_ = false;
  bool leaving_ = false;
};

}  // namespace gradkv
