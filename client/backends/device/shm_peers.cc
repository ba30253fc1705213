#include "client/backends/device/shm_peers.h"

#include <atomic>
#include <cstring>

#include "client/backends/device/shm_schedule.h"
#include "common/core/tensor.h"

namespace gradkv {
namespace {

constexpr std::size_t kMostKeptBytes = std::size_t{8} << 20;

// The asker writes a request to its slot, and each worker copies its own runs into the asker's
// shared memory.
class ShmReads final : public RemoteReads {
 public:
  ShmReads(const Peers::Parts& parts, const Slots& slots)
      : session_(parts.session),
        slots_(slots),
        keys_(parts.keys),
        ring_(parts.ring),
        rows_(parts.rows),
        pool_(parts.host_pool) {}

  void Read(const RowRequest& request, const Rows& rows, std::size_t bytes, void* out) override;
  bool Serve(const std::function<bool()>& settled) override;
  std::optional<std::vector<const std::byte*>> SpilledValue(KeyId id) override;

 private:
  void Ask(const RowRequest& request, const Rows& rows, std::size_t bytes);
  std::vector<int> Awaited() const;

  Session& session_;
  const Slots& slots_;
  const std::deque<DeviceKey>& keys_;
  const Ring& ring_;
  DeviceRows& rows_;
  const std::shared_ptr<Pool> pool_;
  std::atomic<bool> asking_ = false;  // A slot holds one read, so threads take turns.
  Buffer block_;
};

void ShmReads::Read(const RowRequest& request, const Rows& rows, std::size_t bytes, void* out) {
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
      const DeviceKey& key = keys_[request.key];
      key.ReadSpilled(*group.heap(), rank, key.RangeOf(ring_, rank), request.array, unwritten, rows,
                      result);
    }
  }
  std::memcpy(out, result, bytes);
  if (block_.size() > kMostKeptBytes) block_ = {};
}

void ShmReads::Ask(const RowRequest& request, const Rows& rows, std::size_t bytes) {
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
std::vector<int> ShmReads::Awaited() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < session_.group().size(); ++rank) {
    if (!slots_.at(rank, 0).ended && slots_.own(0).read.open[rank]) ranks.push_back(rank);
  }
  return ranks;
}

bool ShmReads::Serve(const std::function<bool()>& settled) {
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

std::optional<std::vector<const std::byte*>> ShmReads::SpilledValue(KeyId id) {
  const DeviceKey& key = keys_[id];
  std::vector<const std::byte*> parts;
  for (int rank = 0; rank < ring_.workers(); ++rank) {
    const auto [begin, end] = key.RangeOf(ring_, rank);
    parts.push_back(begin == end
                        ? nullptr
                        : key.Spilled(*session_.group().heap(), rank, Array::kValue, end - begin));
  }
  return parts;
}

class ShmPeers final : public Peers {
 public:
  explicit ShmPeers(const Parts& parts)
      : slots_(*parts.host_pool, *parts.session.group().heap(), 1),
        schedule_(parts.session.group(), slots_, parts.keys),
        reads_(parts, slots_),
        row_exchange_(parts.session.group(), parts.session.queue(), parts.rows) {
    slots_.Abandon();  // The others read it to the end.
    slots_.Join(parts.collectives.AllGather("create", slots_.address()));
  }

  Schedule& schedule() override { return schedule_; }
  RemoteReads& reads() override { return reads_; }
  Exchange& row_exchange() override { return row_exchange_; }

 private:
  Slots slots_;
  ShmSchedule schedule_;
  ShmReads reads_;
  RowExchange row_exchange_;
};

}  // namespace

ControlPlane JoinOnOneHost(const StoreOptions& options, std::string_view backend) {
  return {std::make_unique<ShmCoordinator>(options, backend), options.rank.value_or(0),
          [](const Peers::Parts& parts) { return std::make_unique<ShmPeers>(parts); }};
}

}  // namespace gradkv
