#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "client/runtime/grpc/servers.h"
#include "client/runtime/shm/shm_coordinator.h"
#include "gradkv/v1/peers.pb.h"

namespace gradkv {

// Messages from rank to rank. Each goes through the server of its receiver's host, so no one host
// carries them all, and one sender's arrive in order. Thread-safe.
class Mail {
 public:
  struct Letter {
    int from = 0;
    v1::PeerMessage message;
    std::string data;

    // It wakes nobody and counts as no work, or no deadlock would ever be seen.
    bool periodic() const { return message.has_heartbeat() || message.has_delays(); }
  };

  Mail(int rank, Servers& servers, ShmCoordinator& group)
      : rank_(rank), servers_(servers), group_(group) {}

  // This rank may be among the receivers.
  void Post(int to, const v1::PeerMessage& message, std::string data = {});
  void PostToAll(const v1::PeerMessage& message);

  std::deque<Letter> Take();

  void OnPiece(const v1::Post& piece, wire::Payload& payload);  // On the network's thread.

 private:
  void Send(int server, std::span<const int> to, const v1::PeerMessage& message, std::string data);
  void Deliver(Letter letter);

  const int rank_;
  Servers& servers_;
  ShmCoordinator& group_;
  std::mutex sending_mu_;                // A message's pieces go in a row.
  std::map<int, std::string> arriving_;  // By sender.
  std::mutex mu_;
  std::deque<Letter> letters_;
};

}  // namespace gradkv
