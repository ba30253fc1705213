#pragma once

#include <memory>

#include "proto/access.h"
#include "server/server.h"

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace gradkv::server {

// Serves a server's status to Prometheus, over HTTP at /metrics. It counts nothing itself, so it
// cannot disagree with `gradkv status`.
class Metrics {
 public:
  // `server` must outlive this. Throws kUnavailable if it cannot listen.
  Metrics(const Server& server, wire::Address listen);
  ~Metrics();

  const wire::Address& address() const { return address_; }  // With the port that was picked.

 private:
  wire::Address address_;
  std::shared_ptr<prometheus::Collectable> collector_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace gradkv::server
