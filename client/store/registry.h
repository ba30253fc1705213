// From a type's name and the user's options to a backend that has joined its peers.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "gradkv/backend.h"

namespace gradkv {

struct Joined {
  std::string type;
  std::string mode;
  int rank = 0;
  int world_size = 1;
  std::shared_ptr<Backend> backend;
  std::function<bool()> interrupted;

  // It does a collective call's work: rank 0, unless the store is elastic.
  int leader() const { return backend->elastic() != nullptr ? backend->elastic()->leader() : 0; }
  bool leads() const { return rank == leader(); }
  bool sits_out() const { return backend->elastic() != nullptr && backend->elastic()->sits_out(); }

  // For a call that has changed the store by halves if that rank has gone.
  void RequireLeader(int expected, std::string_view call) const;
};

// By name. It is defined in client/builtin.cc, so that the front knows of no backend.
std::map<std::string, BackendFactory> BuiltinBackends();

Joined JoinBackend(std::string_view type, StoreOptions options);

}  // namespace gradkv
