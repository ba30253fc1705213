// The first server of a job that names none. It runs in rank 0, and the others find it through the
// launcher's store, or at MASTER_ADDR:MASTER_PORT.
#pragma once

#include <string>

#include "client/runtime/grpc/endpoint.h"
#include "gradkv/store.h"
#include "server/server.h"

namespace gradkv {

class Master {
 public:
  // Whether the options and the environment say enough to look for one on another host.
  static bool MayBeElsewhere(const StoreOptions& options);

  // Starts it on rank 0. On the others it returns once that server answers.
  explicit Master(const StoreOptions& options);

  const Endpoint& endpoint() const { return endpoint_; }

  // Starts this worker's server if it has not, and returns what to tell the others.
  std::string Host();
  const server::Server* own_server() const { return own_server_; }

  // The server that a worker's Host described.
  Endpoint Parse(const std::string& description, std::vector<int> ranks) const;

 private:
  void Find();
  std::string AwaitRoute() const;

  const StoreOptions& options_;
  std::string host_;  // As this worker knows it.
  int fixed_port_ = 0;
  std::string secret_;
  Endpoint endpoint_;
  const server::Server* own_server_ = nullptr;
};

}  // namespace gradkv
