// All that a `device` worker says to the others outside NCCL: through shared memory on one host,
// and through servers on several.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "client/backends/device/device_rows.h"
#include "client/backends/device/schedule.h"
#include "client/runtime/collectives.h"

namespace gradkv {

// Lets one worker read rows that lie on the others' GPUs. It needs no place in the schedule.
class RemoteReads {
 public:
  virtual ~RemoteReads() = default;

  // On the caller's thread, once its own pushes of the key have ended.
  virtual void Read(const RowRequest& request, const Rows& rows, std::size_t bytes, void* out) = 0;

  // The rest are for the exchange. `settled` says that every round that this worker has been given
  // has left its GPUs. False if nothing was served.
  virtual bool Serve(const std::function<bool()>& settled) = 0;

  // Once all have ended: each rank's part of the key's value, on the host, until the next call.
  // Nothing while they are on their way.
  virtual std::optional<std::vector<const std::byte*>> SpilledValue(KeyId key) = 0;
};

class Peers {
 public:
  // What they are made from. It all outlives them.
  struct Parts {
    Session& session;
    Collectives& collectives;
    std::shared_ptr<Pool> host_pool;
    const std::deque<DeviceKey>& keys;
    const Ring& ring;
    DeviceRows& rows;
  };

  virtual ~Peers() = default;

  virtual Schedule& schedule() = 0;
  virtual RemoteReads& reads() = 0;
  virtual Exchange& row_exchange() = 0;

  // The store has closed, and these keys have no shards on the GPUs any more. What was spilled must
  // stay readable for the others, so it may take the keys.
  virtual void Leave(std::deque<DeviceKey>& /*keys*/) {}
};

// A store's workers, and how to make their Peers, which is collective.
struct ControlPlane {
  std::unique_ptr<Coordinator> coordinator;
  int rank_on_host = 0;
  std::function<std::unique_ptr<Peers>(const Peers::Parts&)> make_peers;
};

}  // namespace gradkv
