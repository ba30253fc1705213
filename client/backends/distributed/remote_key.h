#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "client/backends/distributed/compressor.h"
#include "common/engine/partition.h"
#include "common/memory/pool.h"
#include "gradkv/tensor.h"

namespace gradkv {

// Where a key lies on the servers, and what this worker needs to relay its part of it.
struct RemoteKey {
  // The elements [begin, begin + size), which their server knows as its chunk `index`.
  struct Chunk {
    int server;
    std::uint64_t index;
    std::size_t begin;
    std::size_t size;
  };

  DType dtype = DType::kFloat32;
  std::vector<Slice> slices;  // Their owners are servers.
  std::vector<Chunk> chunks;  // In order.

  // Those that this worker sends for its host. They make up its part of the LocalKey.
  std::size_t first = 0;
  std::size_t end = 0;

  // In a training step, this host's weights are the ones that count.
  bool is_weights_source = false;
  Buffer shared_part;  // This worker's, of the value that the host's workers share.

  // These are for its part, and made when first needed.
  Buffer value;  // Shared with the host's other workers. It holds their sum, and then the result.
  Buffer wide;   // For a 16-bit key the sum is here instead, in fp32, to be rounded only once.
  std::optional<Compressor> compressor;
};

}  // namespace gradkv
