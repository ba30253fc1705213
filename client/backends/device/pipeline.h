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
// The update is a kernel, or under Offload the CPU's pass. A lone GPU that keeps its own shards has
// nothing to move, and runs the update on the caller's tensors. It never waits for a peer or a GPU.
// One thread at a time.
class Pipeline {
 public:
  explicit Pipeline(Ring& ring) : ring_(ring) {}

  // Every worker must add the same tasks with the same `block_bytes`.
  void Add(std::vector<Job> jobs, std::size_t block_bytes);

  // Queues what can be queued, and lists the operations whose last bucket that was. False if
  // nothing could be.
  bool Issue(std::vector<Operation*>& issued);

  // The operations whose last bucket the GPUs have finished. False if no bucket has ended.
  bool Reap(std::vector<Operation*>& finished);

  bool all_issued() const { return waiting_.empty(); }
  bool awaited() const;  // The host may have work to do as soon as a bucket ends.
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
    const void* weights = nullptr;   // These two are for Offload::Part.
    Offload::Notes* notes = nullptr;
  };

  // Jobs of one kind and dtype, which can share buckets.
  struct Run {
    Task task;
    DType dtype;
    std::size_t block_bytes;
    bool offloaded;
    std::vector<Job> jobs;
    std::vector<std::vector<Work>> work = {};  // By job, then by GPU.
    std::size_t element_bytes = 0;             // In a block.
    bool carries = false;                      // Offloaded averages come up, to be added to.
    bool in_place = false;  // The results go straight to the caller's weights, with no block.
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
    std::vector<Offload::Part> parts = {};
    bool stream_ordered = false;
  };

  void AddRun(std::vector<Job> jobs, std::size_t block_bytes);
  std::vector<Work> StartRound(const Job& job, bool offloaded) const;

  bool MayStart(const BucketRun& current) const;
  void Start(BucketRun& current);
  void Pack(const BucketRun& current);
  void Update(BucketRun& current);
  void UpdateOnGpus(const BucketRun& current);
  void UpdateOnHost(BucketRun& current);
  void Unpack(BucketRun& current);
  void UpdateInPlace(BucketRun& current);
  void End(BucketRun& current, std::vector<Operation*>& issued);
  void MarkGradientsRead(const BucketRun& current);

  // Calls visit(gpu, piece) for each GPU and piece, with the launcher on that GPU's stream.
  template <typename Visitor>
  void ForEachPiece(const BucketRun& current, const Visitor& visit);

  bool Owns(std::size_t gpu, const Bucket::Piece& piece) const;
  const void* GradientOf(const BucketRun& current, std::size_t gpu,
                         const Bucket::Piece& piece) const;
  std::byte* SumOf(const BucketRun& current, std::size_t gpu, const Bucket::Piece& piece) const;
  std::byte* Results(const BucketRun& current, std::size_t gpu) const;
  std::byte* ResultOf(const BucketRun& current, std::size_t gpu, const Bucket::Piece& piece) const;

  Ring& ring_;
  Launcher launcher_;
  std::deque<BucketRun> waiting_;
  std::deque<BucketRun> running_;
  std::uint64_t issued_ = 0;
  std::uint64_t joined_ = 0;          // Both streams come after this many buckets.
  std::shared_ptr<Event> key_begun_;  // By the last offloaded bucket, if its last key goes on.
};

}  // namespace gradkv
