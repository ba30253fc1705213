#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/backends/cpu_round/push_descriptor.h"
#include "client/runtime/shm/control_block.h"
#include "client/runtime/shm/shared_value.h"
#include "common/engine/shard.h"
#include "gradkv/backend.h"

namespace gradkv {

// What one worker knows about a key.
struct LocalKey {
  // A slice in bytes, and where its owner keeps the value. For a relay, see its descriptor.
  struct Part {
    int owner = 0;
    std::size_t offset = 0;
    std::size_t bytes = 0;
    std::byte* value = nullptr;
  };

  LocalKey(const NewKey& key, std::shared_ptr<ControlBlock<PushDescriptor>> descriptors,
           std::size_t index_in_block)
      : name(key.name),
        dtype(key.value.dtype),
        bytes(key.value.bytes()),
        control(std::move(descriptors)),
        index(index_in_block) {}

  // Returns true if the part is this worker's, whose rank on the host is `rank`.
  bool AddPart(const Part& part, int rank) {
    parts.push_back(part);
    if (part.owner != rank) return false;
    own = part;
    return owned = true;
  }

  bool IsView(const TensorView& tensor) const { return shared && tensor.data == shared->view(); }
  bool Chains(const CallOptions& options) const {
    return chained && options.stage == Stage::kReduce;
  }

  std::string name;
  DType dtype;
  std::size_t bytes;
  std::vector<Part> parts;
  bool owned = false;  // This worker has a part,
  Part own;            // which is this one.
  std::optional<Shard> shard;
  std::shared_ptr<SharedValue> shared;
  bool updated_by_rows = false;

  // If its reduces are a ChainedSum: by chain, how far this worker is, and what it has measured.
  bool chained = false;
  std::array<std::size_t, 2> chunks_added = {};
  std::array<Norms, 2> chained_norms = {};

  std::shared_ptr<ControlBlock<PushDescriptor>> control;
  std::size_t index;

  PushDescriptor& descriptor(int rank) const { return control->at(rank, index); }
  RoundCounters& counters() const { return descriptor(0).counters; }
};

}  // namespace gradkv
