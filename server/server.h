#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "proto/access.h"
#include "proto/contract.h"

namespace gradkv::v1 {
class StatusReply;
}

namespace gradkv::server {

struct Tls {  // The contents of PEM files.
  std::string certificate;
  std::string key;
  std::string client_ca;  // If not empty, workers need a certificate that it has signed.
};

struct ServerOptions {
  wire::Address listen;
  std::size_t memory_limit = 0;
  int max_jobs = 64;
  int threads = 1;
  std::chrono::duration<double> keepalive = wire::kDefaultKeepalive;
  std::optional<std::string> token;
  std::optional<Tls> tls;
};

// Serves the Store service, with gRPC's health and reflection services, from threads of its own.
class Server {
 public:
  // Throws, and says why, if it cannot listen.
  explicit Server(const ServerOptions& options);

  // Fails the running jobs, with a cause that their workers see, and stops within 10 s.
  ~Server();

  wire::Address address() const;  // With the port that was picked, if 0 was asked for.
  v1::StatusReply Status() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradkv::server
