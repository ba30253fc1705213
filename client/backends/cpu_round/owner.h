#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "client/backends/cpu_round/local_key.h"
#include "client/runtime/call_queue.h"
#include "common/engine/round.h"
#include "common/kernels/cpu/batch.h"

namespace gradkv {

// What a worker does with its own part of a key, once its host's workers have all pushed: under
// `local` it applies the rule, and under `distributed` it relays the sum to servers.
class Owner {
 public:
  // The pointers are to the part's first element, and the spans last for the call.
  struct Work {
    const Operation& operation;
    LocalKey& key;
    Decision decision;
    std::span<const void* const> gradients;  // By rank, then by device.
    std::span<void* const> outs;
    bool value_needed;  // Another worker will collect the result from the part's `value`.
  };

  virtual ~Owner() = default;

  // Both return true if all is done once the batch has run. If not, AfterBatch says when it is.
  virtual bool Apply(const Work& work, CpuBatch& batch) = 0;
  virtual bool Pull(const Operation& operation, const LocalKey& key, CpuBatch& batch) = 0;

  // True if it fills the outs of this round by itself, which Apply has then left alone.
  virtual bool Collect(const Operation& /*operation*/, const LocalKey& /*key*/,
                       CpuBatch& /*batch*/) {
    return false;
  }

  // Adds work that has come from elsewhere. False if there was none.
  virtual bool BeforeBatch(CpuBatch& /*batch*/) { return false; }
  virtual std::vector<KeyId> AfterBatch() { return {}; }

  // Whom a round waits for, if not a worker of this host.
  virtual std::string Blame(KeyId /*key*/, std::uint64_t /*round*/) const { return {}; }
};

}  // namespace gradkv
