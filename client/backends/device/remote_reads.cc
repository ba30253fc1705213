#include "client/backends/device/remote_reads.h"

#include <cstring>

namespace gradkv {
namespace {

constexpr std::size_t kMostKeptBytes = std::size_t{8} << 20;

}  // namespace

void RemoteReads::Read(const RowRequest& request, const Rows& rows, std::size_t bytes, void* out) {
  ShmCoordinator& group = session_.group();
  const float unwritten = InitialValue(request.array, request.optimizer);
  if (group.size() == 1) {
    const auto pause = session_.Pause();
    return rows_.Read(request.key, request.array, unwritten, rows, out);
  }

  std::shared_ptr<void> turn;
  const auto take_turn = [&] {
    if (turn || asking_.exchange(true)) return turn != nullptr;
    turn.reset(this, [this](void* /*self*/) { asking_ = false; });
    return true;
  };
  session_.Wait({take_turn, [] { return std::vector<Stall>(); }, /*polled=*/true});
  Ask(request, rows, bytes);
  session_.Wait({[this] { return Awaited().empty(); },
                 [&] { return std::vector{Stall{request.label, Awaited()}}; }});

  std::byte* const result = block_.data() + RowBlock::RowsOffset(rows.ids.size());
  const auto pause = session_.Pause();
  for (int rank = 0; rank < group.size(); ++rank) {
    if (slots_.own(0).read.open[rank]) {
      rows_.ReadSpilled(rank, request.key, request.array, unwritten, rows, result);
    }
  }
  std::memcpy(out, result, bytes);
  if (block_.size() > kMostKeptBytes) block_ = {};
}

void RemoteReads::Ask(const RowRequest& request, const Rows& rows, std::size_t bytes) {
  ShmCoordinator& group = session_.group();
  if (const std::size_t needed = RowBlock::RowsOffset(rows.ids.size()) + bytes;
      !block_ || block_.size() < needed) {
    block_ = pool_->Allocate(needed + (needed / 8), Purpose::kStaging);
  }
  RowBlock::Write(block_.data(), {request.optimizer}, rows);

  RemoteRead& read = slots_.own(0).read;
  read.key = request.key;
  read.array = request.array;
  read.block = group.heap()->Locate(block_.data(), block_.size());
  read.block_bytes = block_.size();
  for (int rank = 0; rank < group.size(); ++rank) read.open[rank] = true;
  group.NotifyAll();
}

// A worker that has ended serves no more, but has spilled its shards.
std::vector<int> RemoteReads::Awaited() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < session_.group().size(); ++rank) {
    if (!slots_.at(rank, 0).ended && slots_.own(0).read.open[rank]) ranks.push_back(rank);
  }
  return ranks;
}

bool RemoteReads::Serve(const std::function<bool()>& settled) {
  ShmCoordinator& group = session_.group();
  bool served = false;
  for (int rank = 0; rank < group.size(); ++rank) {
    RemoteRead& read = slots_.at(rank, 0).read;
    if (!read.open[group.rank()] || !settled()) continue;
    std::byte* const base = group.heap()->Resolve(read.block, read.block_bytes);
    const auto& block = *reinterpret_cast<const RowBlock*>(base);
    rows_.Read(read.key, read.array, InitialValue(read.array, block.terms.optimizer), block.rows(),
               base + RowBlock::RowsOffset(block.count));
    read.open[group.rank()] = false;
    group.Notify(rank);
    served = true;
  }
  return served;
}

}  // namespace gradkv
