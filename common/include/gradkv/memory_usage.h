#pragma once

#include <cstddef>
#include <string>

namespace gradkv {

// The bytes that one worker's store holds in one place.
struct MemoryUsage {
  std::string place;                // "host", "cuda:0" or "emu:0".
  std::size_t weights = 0;          // Its shards' values, and their fp32 master copies.
  std::size_t gradients = 0;        // Tensors from Store::Empty, whatever they are used for.
  std::size_t optimizer_state = 0;  // Its shards' momenta and running averages.
  std::size_t staging = 0;          // Copies in transit, and the records of open rounds.
  std::size_t cached = 0;           // Idle, and kept so that the next step allocates nothing.
  std::size_t total = 0;            // The five above.
  std::size_t peak = 0;             // The largest total so far.

  bool operator==(const MemoryUsage&) const = default;
};

}  // namespace gradkv
