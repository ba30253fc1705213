// What the conformance suite needs to know about a backend. The list is in factories.cc.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "gradkv/store.h"

namespace gradkv::conformance {

Tensor HostTensor(const Shape& shape, DType dtype);

// One backend at one size. The defaults describe host memory.
struct Factory {
  std::string name;  // Ends each test's name.
  int workers = 1;
  int devices = 1;         // Tensors that each worker gives for a key.
  bool processes = false;  // Ranks are forked processes instead of threads.
  bool rank_order = true;  // Sums go by rank, then by device, bit for bit.

  bool buckets = false;   // Rounds go through cached blocks of GPU memory.
  bool offloads = false;  // The shards and Empty are on the host, and weights must be on a GPU.
  int cuda_gpus = 0;      // How many it needs. With any, the caller's tensors are on them.

  int servers = 0;        // With any, the shards are there and the ranks keep none.
  int per_host = 1;       // Ranks in a row that send the servers one sum between them.
  bool hosted = false;    // The servers are inside the ranks, one on each host.
  bool scatters = false;  // Their GPUs take that sum in a reduce.

  // Makes one rank's store. The options arrive with rank, world_size, job and servers filled in.
  std::function<Store(const StoreOptions&)> create;

  // Where a rank keeps its shards and its tensors from Empty, as Store::Memory spells it.
  std::function<std::vector<std::string>(int rank)> places = [](int) {
    return std::vector<std::string>{"host"};
  };

  // Makes one of the caller's tensors.
  std::function<Tensor(int rank, int device, const Shape&, DType)> allocate =
      [](int, int, const Shape& shape, DType dtype) { return HostTensor(shape, dtype); };

  // Copies between host memory and any tensor, in either direction, and waits for the copy.
  std::function<void(void* to, const void* from, std::size_t bytes)> copy =
      [](void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); };

  // Runs on each rank once its store and tensors have gone.
  std::function<void()> finish = [] {};

  // Gives the servers' addresses, with a memory limit on the last if asked. Not for a rank to call.
  std::function<std::vector<std::string>(std::optional<std::size_t> last_limit)> start_servers =
      [](std::optional<std::size_t>) { return std::vector<std::string>(); };

  // What each server holds for the job. Only for a rank to call.
  std::function<std::vector<MemoryUsage>(const StoreOptions&)> server_memory =
      [](const StoreOptions&) { return std::vector<MemoryUsage>(); };
};

inline void PrintTo(const Factory& factory, std::ostream* out) { *out << factory.name; }

}  // namespace gradkv::conformance
