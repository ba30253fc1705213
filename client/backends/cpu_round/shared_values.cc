#include "client/backends/cpu_round/shared_values.h"

#include <string>

#include "common/core/log.h"
#include "common/core/tensor.h"
#include "common/memory/host_memory.h"

namespace gradkv {

NewSharedValues::NewSharedValues(Collectives& collectives, ShmCoordinator& group,
                                 std::span<const NewKey> keys)
    : group_(group), new_keys_(keys) {
  for (const NewKey& key : keys) {
    offsets_.push_back(offsets_.back() + (key.shared ? RoundUp(key.value.bytes(), PageSize()) : 0));
  }
  if (offsets_.back() == 0) return;
  const std::vector<std::string> offers = collectives.Agree("init", [&]() -> std::string {
    if (!SharedValue::Supported()) return "";
    return std::to_string(group.rank() == 0 ? group.heap()->Claim(offsets_.back()) : 0);
  });
  for (int rank = 0; rank < group.size(); ++rank) {
    if (!offers[group.JobRank(rank)].empty()) continue;
    if (rank != group.rank()) return;
    Log().info("/proc/self/pagemap cannot be read here, so each worker keeps its own weights");
    return;
  }
  file_offset_ = std::stoull(offers[group.JobRank(0)]);
}

NewSharedValues::~NewSharedValues() {
  if (mappings_ && !filled_) group_.heap()->FreePages(file_offset_, offsets_.back());
}

// Each owner takes the pages of its own part, which so lie near its cores.
Buffer NewSharedValues::Place(LocalKey& key, Pool& pool) {
  const std::size_t offset = offsets_[key.index];
  if (file_offset_ == 0 || offset == offsets_[key.index + 1]) return {};
  SharedHeap& heap = *group_.heap();
  if (!mappings_) {
    mappings_ = std::make_shared<ValueMappings>(heap.file(), file_offset_, offsets_.back());
  }
  key.shared = std::make_shared<SharedValue>(mappings_, offset, key.bytes);
  if (!key.owned) return {};
  return pool.Adopt(key.own.bytes, Purpose::kWeights, [&] {
    const bool taken = heap.TakePages(file_offset_ + offset + key.own.offset, key.own.bytes);
    return taken ? key.shared->shared() + key.own.offset : nullptr;
  });
}

void NewSharedValues::Fill(std::span<const LocalKey> keys, GpuSet& gpus) {
  for (const LocalKey& key : keys) {
    if (!key.shared || group_.rank() != 0) continue;
    gpus.Read(new_keys_[key.index].value, 0, key.shared->shared(), key.bytes);
  }
  filled_ = true;
}

std::shared_ptr<void> LendValue(const LocalKey& key) {
  return key.shared ? key.shared->Lend() : nullptr;
}

std::vector<bool> FindEdits(const std::deque<LocalKey>& keys, std::span<const KeyId> ids) {
  std::vector<SharedValue*> values;
  for (const KeyId id : ids) {
    if (keys[id].shared) values.push_back(keys[id].shared.get());
  }
  SharedValue::Scan(values);
  std::vector<bool> edited;
  for (const KeyId id : ids) edited.push_back(keys[id].shared && keys[id].shared->edited());
  return edited;
}

}  // namespace gradkv
