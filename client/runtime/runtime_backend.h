#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/runtime/collectives.h"
#include "client/runtime/gpu_set.h"
#include "client/runtime/row_stager.h"
#include "client/runtime/session.h"
#include "client/runtime/shm/control_block.h"
#include "common/engine/partition.h"
#include "common/engine/shard.h"
#include "gradkv/backend.h"

namespace gradkv {

// Throws kInvalidArgument for an option that a backend of one host would silently ignore.
void CheckHostOptions(std::string_view backend, const StoreOptions& options);

// `value` is memory for it, if the key has a value that is not the shard's own.
Shard MakeShard(Pool& pool, const NewKey& key, const Slice& slice, Buffer value = {});

// What is the same for every built-in backend: its calls, waits and memory.
class RuntimeBackend : public Backend, public BackendMemory {
 public:
  std::vector<std::string> AllGather(std::string_view call, std::string_view message) override;
  void SetRule(std::span<const KeyId> keys, const Optimizer& optimizer, RuleChange change) override;
  std::shared_ptr<Pending> Submit(Request request) override;
  std::shared_ptr<Pending> PushRows(const RowRequest& request) override;
  void PullRows(std::span<const RowRequest> requests) final;
  void Drain() final;
  std::vector<KeyProgress> Progress(std::span<const KeyId> keys) override;
  [[noreturn]] void Fail(const Error& cause) final { session_->Fail(cause); }
  void Broadcast(std::span<const Entry> entries) final;
  void Close(bool haste) final;

  BackendMemory& memory() final { return *this; }
  Tensor Empty(const Shape& shape, DType dtype, std::string_view place) final;
  std::map<int, std::vector<MemoryUsage>> Usage() final;
  void ResetPeak() final;

 protected:
  RuntimeBackend(const StoreOptions& options, std::unique_ptr<Coordinator> coordinator);

  // Collective. For a job of one host.
  RuntimeBackend(const StoreOptions& options, std::string_view name)
      : RuntimeBackend(options, std::make_unique<ShmCoordinator>(options, name)) {}

  // Lists a pool in Usage, and lets Empty use it for tensors on `device`.
  void AddPlace(std::shared_ptr<Pool> pool, Device device);

  // The half of Init that can be refused. Makes a record for each of `count` keys, and calls
  // place(control) to reserve all else that they need. If that throws on any worker, all throw.
  // Otherwise it returns with the records of this host's workers joined.
  template <typename Record, typename PlaceKeys>
  void AgreeOnKeys(Pool& pool, std::size_t count, const PlaceKeys& place);

  // Gives `count` new keys their lanes, and runs `keep` while nothing else can read the keys.
  void AdmitKeys(std::size_t count, const std::function<void()>& keep);

  // Shared memory for the copies of rows.
  virtual Pool& RowPool() = 0;

  // This worker's pushes of those keys have ended.
  virtual void ReadRows(std::span<const RowRead> reads) = 0;

  // For a backend that has no better way with Stage::kApplyAgreed: makes it a whole round, to
  // which one worker gives the gradient. They take turns by key, unless the servers choose.
  void GiveAgreedOnce(Request& request, bool everyone = false) const;

  // The next three are called with submit_mu held, on a store that is open.

  // This worker's shards of the keys.
  virtual std::vector<Shard*> ShardsOf(std::span<const KeyId> keys) = 0;

  // Readies the request's tensors, or throws and changes nothing.
  virtual Attachments Attach(Request& request) = 0;

  // Takes what a round cannot do without, before anything else is allocated.
  virtual void ReserveForRounds() {}

  // May add to an error that `optimizer` met on these keys.
  virtual Error ExplainRule(const Error& error, std::span<const KeyId> /*keys*/,
                            const Optimizer& /*optimizer*/) {
    return error;
  }

  // The session has closed, and submit_mu_ is held. Unless this worker is the last to leave, what
  // the others may read in shared memory must stay there.
  virtual void FreeKeys(bool last) = 0;

  bool leads() const { return session_->coordinator().rank() == session_->coordinator().leader(); }
  Session& session() const { return *session_; }
  ShmCoordinator& group() const { return session_->group(); }
  SharedHeap& heap() const { return *group().heap(); }
  Collectives& collectives() { return collectives_; }
  GpuSet& gpus() { return gpus_; }

  // Held to submit. Keys change only under it and a pause, so either lets them be read.
  std::mutex& submit_mu() { return submit_mu_; }

 private:
  struct Place {
    std::shared_ptr<Pool> pool;
    Device device;
  };

  // Locks submit_mu, and throws if the store has failed or is closed.
  std::unique_lock<std::mutex> LockOpen();
  std::vector<Shard::State> ReserveState(std::span<const KeyId> keys, const Optimizer& optimizer);
  std::shared_ptr<Pending> TrySubmit(Request& request);

  GpuSet gpus_;
  const std::shared_ptr<Session> session_;
  Collectives collectives_;
  std::vector<Place> places_;
  RowStager row_stager_;
  std::mutex submit_mu_;
};

template <typename Record, typename PlaceKeys>
void RuntimeBackend::AgreeOnKeys(Pool& pool, std::size_t count, const PlaceKeys& place) {
  std::shared_ptr<ControlBlock<Record>> control;
  const std::vector<std::string> addresses = collectives_.Agree("init", [&] {
    control = std::make_shared<ControlBlock<Record>>(pool, heap(), count);
    place(control);
    return control->address();
  });
  std::vector<std::string> here(static_cast<std::size_t>(group().size()));
  for (int rank = 0; rank < group().size(); ++rank) here[rank] = addresses[group().JobRank(rank)];
  try {
    control->Join(here);
  } catch (const Error& error) {
    session_->Fail(error);
  }
}

}  // namespace gradkv
