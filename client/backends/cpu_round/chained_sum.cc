#include "client/backends/cpu_round/chained_sum.h"

#include <algorithm>
#include <vector>

#include "common/core/tensor.h"
#include "common/optim/optimizer.h"

namespace gradkv {
namespace {

constexpr std::size_t kChunkBytes = std::size_t{256} << 10;
constexpr std::size_t kChunksPerThread = 2;

std::size_t ChunksOf(const LocalKey& key, std::size_t chain) {
  return ((RoundUp(key.bytes, kChunkBytes) / kChunkBytes) + 1 - chain) / 2;
}

// The counts only grow, so nobody has to reset them.
std::uint64_t StartOf(std::uint64_t round, const LocalKey& key) {
  return round * (ChunksOf(key, 0) + 1);
}

}  // namespace

ChainedSum::ChainedSum(ShmCoordinator& group, LocalKey& key, std::uint64_t round)
    : group_(group), key_(key), round_(round) {
  for (int rank = 0; rank < group.size(); ++rank) {
    if (key.descriptor(rank).num_gradients > 0) chains_[0].push_back(rank);
    carry_ += key.descriptor(rank).carry;
  }
  chains_[1] = chains_[0];
  if (chains_[1].size() > 1 && carry_ == 0) std::swap(chains_[1][0], chains_[1][1]);
}

std::size_t ChainedSum::DoneBy(int rank, std::size_t chain) const {
  const std::uint64_t start = StartOf(round_, key_);
  return std::max(key_.descriptor(rank).chunks_added[chain].load(), start) - start;
}

bool ChainedSum::Add(const Tensors& gradients, CpuBatch& batch) const {
  bool added = false;
  for (const std::size_t chain : {0, 1}) {
    const auto own = std::ranges::find(chains_[chain], group_.rank());
    const std::size_t ready =
        own == chains_[chain].begin() ? ChunksOf(key_, chain) : DoneBy(own[-1], chain);
    std::size_t& done = key_.chunks_added[chain];
    const std::size_t end = std::min(ready, done + (kChunksPerThread * batch.threads()));
    for (; done < end; added = true) AddChunk((2 * done++) + chain, gradients, batch);
  }
  return added;
}

void ChainedSum::AddChunk(std::size_t chunk, const Tensors& gradients, CpuBatch& batch) const {
  const bool first = chains_[chunk % 2].front() == group_.rank();
  const bool last = chains_[chunk % 2].back() == group_.rank();
  const std::size_t width = DTypeSize(key_.dtype);
  for (const LocalKey::Part& part : key_.parts) {
    const std::size_t begin = std::max(chunk * kChunkBytes, part.offset);
    const std::size_t end = std::min((chunk + 1) * kChunkBytes, part.offset + part.bytes);
    if (begin >= end) continue;
    const PushDescriptor& owner = key_.descriptor(part.owner);
    const double carry = owner.rows.arrays[static_cast<int>(Array::kAverage)] != 0 ? carry_ : 0;
    Pass pass;
    pass.step = AveragingStep(last ? group_.size() : 1, first ? carry : 1);
    pass.size = (end - begin) / width;
    pass.gradient_dtype = key_.dtype;
    pass.weights = pass.value = group_.heap()->Resolve(
        owner.average + ((begin - part.offset) / width * sizeof(float)), pass.size * sizeof(float));
    SmallVector<const void*, 1> terms;
    for (const TensorView& gradient : gradients) terms.push_back(Advance(gradient.data, begin));
    if (first && !last && carry == 0 && terms.size() == 1 && key_.dtype == DType::kFloat32) {
      batch.AddCopy(pass.value, terms[0], end - begin);  // It does not read the old average.
    } else {
      Norms* const norms = last ? &key_.chained_norms[chunk % 2] : nullptr;
      batch.AddPass(pass, {terms.begin(), terms.end()}, {}, norms);
    }
  }
}

bool ChainedSum::PassOn(const LocalKey& key, int rank, std::uint64_t round) {
  for (const std::size_t chain : {0, 1}) {
    key.descriptor(rank).chunks_added[chain] = StartOf(round, key) + key.chunks_added[chain];
  }
  return key.chunks_added == std::array{ChunksOf(key, 0), ChunksOf(key, 1)};
}

std::vector<int> ChainedSum::Awaited() const {
  std::vector<int> ranks;
  for (const std::size_t chain : {0, 1}) {
    const auto behind = [&](int rank) { return DoneBy(rank, chain) < ChunksOf(key_, chain); };
    const auto first = std::ranges::find_if(chains_[chain], behind);
    if (first != chains_[chain].end() && ranks != std::vector{*first}) ranks.push_back(*first);
  }
  return ranks;
}

}  // namespace gradkv
