#include "client/runtime/row_exchange.h"

#include "common/trace/trace.h"

namespace gradkv {

void RowOwner::ApplyRound(KeyId key, std::uint64_t round, std::span<const RowBlock* const> blocks,
                          std::size_t bytes) {
  for (int rank = 1; rank < std::ssize(blocks); ++rank) {
    RequireSameTerms(name(key), round, blocks.front()->terms, rank, blocks[rank]->terms);
  }
  const bool sums = std::holds_alternative<Sum>(blocks.front()->terms.optimizer);
  const trace::Span span(sums ? trace::Kind::kSum : trace::Kind::kSumUpdate,
                         {bytes, name(key), round});
  Apply(key, blocks);
}

std::span<const RunMerger::Merged> RowOwner::Merge(std::span<const RowBlock* const> blocks,
                                                   std::size_t begin, std::size_t end,
                                                   DType key_dtype) {
  const std::size_t width = DTypeSize(DTypeOf(blocks.front()->terms.array(), key_dtype));
  for (const RowBlock* const block : blocks) {
    const std::byte* const data = block->data();
    ForEachRun(block->rows(), begin, end, [&](const Run& run) {
      merger_.Add(run.begin, run.size, data + (run.position * width));
    });
  }
  return merger_.Take();
}

Exchange::Outcome RowExchange::Progress() {
  bool told = false;
  for (const Operation* const operation : queue_.TakeOpenedRows()) {
    const Buffer& buffer = *static_cast<const StagedRows&>(*operation->attachment).buffer;
    RowDescriptor& descriptor = owner_.descriptor(operation->transfer.key, group_.rank());
    descriptor.block = group_.heap()->Locate(buffer.data(), buffer.size());
    descriptor.block_bytes = buffer.size();
    descriptor.pushed_round = operation->round;
    open_.push_back(operation);
    told = true;
  }
  if (told) group_.NotifyAll();

  bool worked = told;
  std::erase_if(open_, [&](const Operation* operation) {
    const KeyId key = operation->transfer.key;
    RowDescriptor& descriptor = owner_.descriptor(key, group_.rank());
    if (descriptor.applied_round < operation->round) {
      if (!Behind(key, &RowDescriptor::pushed_round, operation->round).empty()) return false;
      Apply(key, operation->round);
      worked = true;
      if (group_.failed()) return false;  // A block may have changed while it was read.
      descriptor.applied_round = operation->round;
      group_.NotifyAll();
    }
    if (!Behind(key, &RowDescriptor::applied_round, operation->round).empty()) return false;
    queue_.Finish(*operation);
    return worked = true;
  });
  return worked ? Outcome::kWorked : Outcome::kIdle;
}

void RowExchange::Apply(KeyId key, std::uint64_t round) {
  std::vector<const RowBlock*> blocks;
  std::size_t bytes = 0;
  for (int rank = 0; rank < group_.size(); ++rank) {
    const RowDescriptor& descriptor = owner_.descriptor(key, rank);
    blocks.push_back(reinterpret_cast<const RowBlock*>(
        group_.heap()->Resolve(descriptor.block, descriptor.block_bytes)));
    bytes += descriptor.block_bytes;
  }
  owner_.ApplyRound(key, round, blocks, bytes);
}

std::vector<int> RowExchange::Behind(KeyId key, Mark mark, std::uint64_t round) const {
  return group_.PeersBehind(round,
                            [&](int rank) { return (owner_.descriptor(key, rank).*mark).load(); });
}

Stall RowExchange::Explain(KeyId key, std::uint64_t round) {
  Stall stall{DescribeRowRound(owner_.name(key), round),
              Behind(key, &RowDescriptor::pushed_round, round)};
  if (stall.missing.empty()) stall.missing = Behind(key, &RowDescriptor::applied_round, round);
  return stall;
}

}  // namespace gradkv
