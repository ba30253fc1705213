#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "client/backends/device/placement.h"
#include "client/backends/device/schedule.h"
#include "common/device/launcher.h"
#include "common/engine/buckets.h"

namespace gradkv {

// One task of the schedule, as this worker carries it out.
struct Job {
  Task task;
  DeviceKey* key;
  Operation* operation;  // Null for a pull that only others want.
};

// Queues buckets on the GPUs. Each goes down one stream of each GPU, through one block of memory:
//
//   pack, reduce-scatter, update, all-gather, unpack
//
// A store of one GPU has nothing to exchange, and runs the update alone, on the caller's tensors.
// It never waits for a peer. One thread at a time.
class Pipeline {
 public:
  explicit Pipeline(Ring& ring) : ring_(ring) {}

  // Every worker must add the same tasks with the same `block_bytes`.
  void Add(std::vector<Job> jobs, std::size_t block_bytes);

  // Queues what can be queued. False if nothing could.
  bool Issue();

  // The operations whose last bucket the GPUs have finished. False if no bucket has ended.
  bool Reap(std::vector<Operation*>& finished);

  bool all_issued() const { return waiting_.empty(); }
  bool idle() const { return waiting_.empty() && running_.empty(); }
  std::uint64_t issued() const { return issued_; }
  std::uint64_t ended() const { return issued_ - running_.size(); }

  // Lets go of the blocks. The GPUs must have stopped.
  void Clear();

 private:
  enum class Phase : std::uint8_t { kPack, kUpdate, kUnpack };

  // One GPU's part in a job. For a pull the pass says only where the value is.
  struct Work {
    Pass pass;
    const void* gradient = nullptr;  // For its slice, unless that comes from the bucket.
  };

  // Jobs of one kind and dtype, which can share buckets.
  struct Run {
    Task task;
    DType dtype;
    std::size_t block_bytes;
    std::vector<Job> jobs;
    std::vector<std::vector<Work>> work;  // By job, then by GPU.
  };

  struct HostCopy {
    void* to;
    const void* from;
    std::size_t bytes;
  };

  struct BucketRun {
    std::shared_ptr<const Run> run;
    Bucket bucket;
    Phase next = Phase::kPack;
    std::vector<Communicator::Member> blocks = {};  // By GPU, like the two below.
    std::vector<Buffer> held = {};
    std::vector<std::shared_ptr<Event>> ends = {};
    std::vector<HostCopy> host_copies = {};  // From the first GPU, once the bucket has ended.
  };

  void AddRun(std::vector<Job> jobs, std::size_t block_bytes);
  std::vector<Work> StartRound(const Job& job) const;

  bool MayStart(const BucketRun& current) const;
  void Start(BucketRun& current);
  void Pack(const BucketRun& current);
  void Update(const BucketRun& current);
  void Unpack(BucketRun& current);
  void UpdateInPlace(BucketRun& current);
  void End(BucketRun& current);

  // Calls visit(gpu, piece) for each GPU and piece, with the launcher on that GPU's stream.
  template <typename Visitor>
  void ForEachPiece(const BucketRun& current, const Visitor& visit);

  bool Owns(std::size_t gpu, const Bucket::Piece& piece) const;
  std::byte* SumOf(const BucketRun& current, std::size_t gpu, const Bucket::Piece& piece) const;
  std::byte* Results(const BucketRun& current, std::size_t gpu) const;
  std::byte* ResultOf(const BucketRun& current, std::size_t gpu, const Bucket::Piece& piece) const;

  Ring& ring_;
  Launcher launcher_;
  std::deque<BucketRun> waiting_;
  std::deque<BucketRun> running_;
  std::uint64_t issued_ = 0;
};

}  // namespace gradkv
