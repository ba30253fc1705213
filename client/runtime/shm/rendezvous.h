#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include "client/runtime/shm/shared_heap.h"
#include "client/runtime/shm/socket.h"
#include "gradkv/store.h"

namespace gradkv {

// What a worker holds once all have joined. The memory is new for every group, so nothing from an
// earlier attempt under the same name can reach it.
struct HostGroup {
  std::shared_ptr<SharedHeap> heap;
  Ref control = 0;          // Zeroed memory that all of them know.
  Listener listener;        // Rank 0's.
  std::vector<Link> links;  // By rank. Rank 0 has one to each of the others, and they one to it.
};

// Returns once every rank has called it with the same job, name, world size and backend.
HostGroup Rendezvous(const StoreOptions& options, std::string_view backend,
                     std::size_t control_bytes);

}  // namespace gradkv
