#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "proto/payload.h"

namespace gradkv::server {

// How a server inside a worker reaches the tensors of that worker's host, so that they need no
// socket. Thread-safe.
class Loans {
 public:
  // Null for an address that the rank may not use, or may use no more.
  using Resolver = std::function<std::byte*(int rank, std::uint64_t at, std::size_t bytes)>;

  // Once this returns, nothing that the last resolver gave is in use.
  void Set(Resolver resolver) {
    const std::scoped_lock lock(mu_);
    resolver_ = std::move(resolver);
  }

  // Held around Resolve and the use of what it returns.
  [[nodiscard]] std::shared_lock<std::shared_mutex> Hold() const { return std::shared_lock(mu_); }

  std::byte* Resolve(int rank, std::uint64_t at, std::size_t bytes) const {
    if (!resolver_) throw wire::Malformed("it names memory that the server does not share");
    if (std::byte* const data = resolver_(rank, at, bytes)) return data;
    throw MakeError(ErrorCode::kFailedPrecondition,
                    "rank {} closed the store in the middle of a round. See its log for an error.",
                    rank);
  }

 private:
  mutable std::shared_mutex mu_;
  Resolver resolver_;
};

}  // namespace gradkv::server
