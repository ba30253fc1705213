#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/core/thread_pool.h"
#include "common/memory/host_memory.h"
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

class Attempt;

struct ServerOptions {
  static constexpr int kMostThreadsByDefault = 16;

  wire::Address listen;
  std::size_t memory_limit = TotalHostBytes() / 5 * 4;
  int max_jobs = 64;
  int threads = std::min(UsableCores(), kMostThreadsByDefault);
  std::chrono::duration<double> keepalive = wire::kDefaultKeepalive;
  std::optional<std::string> token;
  std::optional<Tls> tls;

  // It takes Posts and loans, has no health service, and leaves the log to the worker.
  bool in_worker = false;
  std::function<void(int fd)> on_socket;  // Sees each as it opens.
};

// Serves the Store service from threads of its own.
class Server {
 public:
  // Throws, and says why, if it cannot listen.
  explicit Server(const ServerOptions& options);

  // Fails the running jobs, with a cause that their workers see, and stops within 10 s.
  ~Server();

  wire::Address address() const;  // With the port that was picked, if 0 was asked for.
  v1::StatusReply Status() const;
  std::shared_ptr<Attempt> Find(std::uint64_t attempt) const;  // Null if it is over.

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradkv::server
