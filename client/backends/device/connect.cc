#include "client/backends/device/connect.h"

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "client/runtime/gpu_set.h"
#include "common/core/error.h"

namespace gradkv {
namespace {

using Await = std::function<void(const std::function<bool()>& reached)>;

constexpr std::size_t kColumn = 64;

// Never zero, and different for each GPU and place, so a lost or misplaced term changes a sum.
std::uint32_t Term(std::size_t gpu, std::size_t place) {
  return static_cast<std::uint32_t>((gpu + 1) * (2 * place + 1));
}

void SumEverywhere(Communicator& communicator, std::span<const Communicator::Member> blocks,
                   const Await& await) try {
  const auto ready = [&] { return communicator.Ready(); };
  communicator.ReduceScatter(blocks, kColumn, Wire::kUInt32);
  await(ready);
  communicator.AllGather(blocks, kColumn * sizeof(std::uint32_t));
  await(ready);
  for (const Communicator::Member& block : blocks) {
    const std::shared_ptr<Event> end = block.stream->Record();
    await([&] { return ready() && end->Done(); });
  }
  await(ready);  // A collective that has failed ends too.
} catch (...) {
  communicator.Abort();  // Or freeing the blocks would wait for a lost peer.
  std::vector<Stream*> streams;
  for (const Communicator::Member& block : blocks) streams.push_back(block.stream);
  Quiesce(streams);
  throw;
}

void CheckRing(Ring& ring, const Await& await) {
  const auto gpus = static_cast<std::size_t>(ring.size());
  std::vector<std::uint32_t> values(gpus * kColumn);
  const std::size_t bytes = values.size() * sizeof(std::uint32_t);

  std::vector<Buffer> held;
  std::vector<Communicator::Member> blocks;
  for (const Member& member : ring.members) {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = Term(ring.first + held.size(), i);
    // Its own pool, so that the store's ledger starts at zero.
    const auto pool = std::make_shared<Pool>(member.gpu->name(), member.gpu, std::nullopt);
    void* const block = held.emplace_back(pool->Allocate(bytes, Purpose::kStaging)).data();
    member.side->Copy(block, values.data(), bytes);
    member.side->Synchronize();
    blocks.push_back({member.streams[0].get(), block});
  }

  SumEverywhere(*ring.communicator, blocks, await);

  for (std::size_t gpu = 0; gpu < blocks.size(); ++gpu) {
    const Member& member = ring.members[gpu];
    member.side->Copy(values.data(), blocks[gpu].buffer, bytes);
    member.side->Synchronize();
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto sum = static_cast<std::uint32_t>(Term(0, i) * gpus * (gpus + 1) / 2);
      if (values[i] == sum) continue;
      throw MakeError(ErrorCode::kDataLoss,
                      "copies between the GPUs are corrupt: a test sum gave {} on {}, and should "
                      "be {}. The IOMMU or PCIe ACS can cause this. Turn those off, or set "
                      "NCCL_P2P_DISABLE=1 so that NCCL goes through the host.",
                      values[i], member.gpu->name(), sum);
    }
  }
}

}  // namespace

void Connect(Ring& ring, Platform& platform, Session& session, Collectives& collectives) try {
  const std::string id =
      collectives.AllGather("create", ring.first == 0 ? platform.NewCommunicatorId() : "")[0];
  std::vector<std::shared_ptr<Gpu>> gpus;
  for (Member& member : ring.members) {
    gpus.push_back(member.gpu);
    member.aborted = std::make_unique<AbortFlag>(member.gpu);
  }
  ring.communicator = platform.Connect(id, gpus, ring.first, ring.size());
  const auto stalls = [&] {
    const auto others = session.group().PeersBehind(1, [](int /*rank*/) { return 0U; });
    return std::vector{Stall{"the start of NCCL", others, "the other hosts"}};
  };
  const auto await = [&](const std::function<bool()>& reached) {
    session.Wait({.reached = reached, .stalls = stalls, .polled = true});
  };
  await([&] { return ring.communicator->Ready(); });
  CheckRing(ring, await);
  collectives.Barrier("create");
} catch (const Error& error) {
  session.Fail(error);
}

}  // namespace gradkv
