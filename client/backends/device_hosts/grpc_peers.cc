#include "client/backends/device_hosts/grpc_peers.h"

#include <algorithm>
#include <utility>

#include "client/backends/device/device_backend.h"
#include "client/backends/device_hosts/grpc_reads.h"
#include "client/backends/device_hosts/grpc_rows.h"
#include "client/hosts/hosts.h"
#include "client/runtime/runtime_backend.h"

namespace gradkv {
namespace {

// The exchange of rows is driven first, so it also hands out the mail.
class GrpcPeers final : public Peers, private Exchange {
 public:
  explicit GrpcPeers(const Parts& parts)
      : coordinator_(static_cast<GrpcCoordinator&>(parts.session.coordinator())),
        schedule_(coordinator_, parts),
        rows_(coordinator_, parts),
        reads_(coordinator_, parts, schedule_) {}

  Schedule& schedule() override { return schedule_; }
  RemoteReads& reads() override { return reads_; }
  Exchange& row_exchange() override { return *this; }

  void Leave(std::deque<DeviceKey>& keys) override {
    if (!schedule_.spilled() || coordinator_.host().failed() || std::exchange(left_, true)) return;
    v1::PeerMessage message;
    message.mutable_left();
    coordinator_.mail().PostToAll(message);
    reads_.ServeAfterLeaving(std::exchange(keys, {}));
  }

 private:
  Outcome Progress() override {
    bool worked = false;
    for (Mail::Letter& letter : coordinator_.mail().Take()) {
      worked |= !letter.periodic();
      if (letter.message.has_left()) coordinator_.NoteDeparture(letter.from);
      schedule_.Receive(letter);
      rows_.Receive(letter);
      if (letter.message.has_read() || letter.message.has_answer())
        reads_.Receive(std::move(letter));
    }
    return rows_.Progress() || worked ? Outcome::kWorked : Outcome::kIdle;
  }

  Stall Explain(KeyId key, std::uint64_t round) override { return rows_.Explain(key, round); }
  void Halt() noexcept override {}

  GrpcCoordinator& coordinator_;
  GrpcSchedule schedule_;
  GrpcRows rows_;
  GrpcReads reads_;
  bool left_ = false;
};

}  // namespace

std::shared_ptr<Backend> MakeDeviceBackendAcrossHosts(const StoreOptions& options) {
  CheckHostOptions("device", options);
  StoreOptions apart = options;
  apart.host_sum = false;  // So each worker is rank 0 of its own shared memory.
  std::unique_ptr<GrpcCoordinator> coordinator = JoinHosts(apart, "device");
  int rank_on_host = 0;
  for (const Endpoint& host : coordinator->servers().endpoints()) {
    const auto own = std::ranges::find(host.ranks, coordinator->rank());
    if (own != host.ranks.end()) rank_on_host = static_cast<int>(own - host.ranks.begin());
  }
  const auto make_peers = [](const Peers::Parts& parts) {
    return std::make_unique<GrpcPeers>(parts);
  };
  return MakeDeviceBackendOver({std::move(coordinator), rank_on_host, make_peers}, options);
}

}  // namespace gradkv
