#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "client/backends/cpu_round/local_key.h"
#include "client/runtime/collectives.h"
#include "client/runtime/gpu_set.h"

namespace gradkv {

// Makes the shared values of one Init. They lie end to end, so that one look finds all edits.
class NewSharedValues {
 public:
  // Collective if any key asks to be shared.
  NewSharedValues(Collectives& collectives, ShmCoordinator& group, std::span<const NewKey> keys);
  NewSharedValues(const NewSharedValues&) = delete;
  NewSharedValues& operator=(const NewSharedValues&) = delete;
  ~NewSharedValues();  // Frees their memory, unless they were filled.

  // Gives a key whose parts are known its value, if it has one. Returns this worker's part of that.
  Buffer Place(LocalKey& key, Pool& pool);

  // Once all workers have placed theirs, the host's first copies the values in.
  void Fill(std::span<const LocalKey> keys, GpuSet& gpus);

 private:
  ShmCoordinator& group_;
  const std::span<const NewKey> new_keys_;
  std::vector<std::size_t> offsets_ = {0};  // By key, and then the end.
  std::size_t file_offset_ = 0;             // Zero if nothing is shared.
  std::shared_ptr<ValueMappings> mappings_;
  bool filled_ = false;
};

// For BackendMemory. The exchange must be paused.
std::shared_ptr<void> LendValue(const LocalKey& key);
std::vector<bool> FindEdits(const std::deque<LocalKey>& keys, std::span<const KeyId> ids);

}  // namespace gradkv
