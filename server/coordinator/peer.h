#pragma once

#include <optional>
#include <span>
#include <string>

#include "gradkv/v1/store.pb.h"
#include "proto/payload.h"

namespace gradkv::server {

// One worker's stream, as an attempt sees it. Thread-safe. No call blocks, or calls back.
class Peer {
 public:
  // What has been sent and has yet to leave. A stored value is only lent, so it counts no bytes.
  struct Backlog {
    std::size_t items = 0;  // Results, and messages of other kinds.
    std::size_t bytes = 0;
  };

  virtual ~Peer() = default;

  virtual std::string address() const = 0;
  virtual Backlog backlog() = 0;
  virtual void Send(const v1::ServerMessage& message, std::span<const wire::Piece> payload) = 0;

  // Nothing more is read or sent. Only the first call counts.
  virtual void End(const std::optional<Error>& failure) = 0;
};

}  // namespace gradkv::server
