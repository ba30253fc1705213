#include "client/backends/host/row_exchange.h"

#include <algorithm>

#include "common/trace/trace.h"

namespace gradkv {

std::span<const RunMerger::Merged> RowKeeper::Merge(std::span<const RowBlock* const> blocks,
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
    RowPost& post = keeper_.post(operation->transfer.key, group_.rank());
    post.block = group_.heap()->Locate(buffer.data(), buffer.size());
    post.block_bytes = buffer.size();
    post.posted_round = operation->round;
    open_.push_back(operation);
    told = true;
  }
  if (told) group_.RingAll();

  bool worked = told;
  std::erase_if(open_, [&](const Operation* operation) {
    const KeyId key = operation->transfer.key;
    RowPost& post = keeper_.post(key, group_.rank());
    if (post.applied_round < operation->round) {
      if (!Behind(key, &RowPost::posted_round, operation->round).empty()) return false;
      Apply(key, operation->round);
      worked = true;
      if (group_.failed()) return false;  // A block may have changed while it was read.
      post.applied_round = operation->round;
      group_.RingAll();
    }
    if (!Behind(key, &RowPost::applied_round, operation->round).empty()) return false;
    queue_.Finish(*operation);
    return worked = true;
  });
  return worked ? Outcome::kWorked : Outcome::kIdle;
}

void RowExchange::Apply(KeyId key, std::uint64_t round) {
  std::vector<const RowBlock*> blocks;
  std::size_t bytes = 0;
  for (int rank = 0; rank < group_.size(); ++rank) {
    const RowPost& post = keeper_.post(key, rank);
    blocks.push_back(
        reinterpret_cast<const RowBlock*>(group_.heap()->Resolve(post.block, post.block_bytes)));
    bytes += post.block_bytes;
    RequireSameTerms(keeper_.name(key), round, blocks.front()->terms, rank, blocks.back()->terms);
  }
  const bool sums = std::holds_alternative<Sum>(blocks.front()->terms.optimizer);
  const trace::Span span(sums ? trace::Kind::kSum : trace::Kind::kSumUpdate,
                         {bytes, keeper_.name(key), round});
  keeper_.Apply(key, blocks);
}

std::vector<int> RowExchange::Behind(KeyId key, Mark mark, std::uint64_t round) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank() && keeper_.post(key, rank).*mark < round) ranks.push_back(rank);
  }
  return ranks;
}

Stall RowExchange::Explain(KeyId key, std::uint64_t round) {
  Stall stall{DescribeRowRound(keeper_.name(key), round),
              Behind(key, &RowPost::posted_round, round)};
  if (stall.missing.empty()) stall.missing = Behind(key, &RowPost::applied_round, round);
  return stall;
}

}  // namespace gradkv
