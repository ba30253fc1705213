#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "common/device/launcher.h"
#include "common/device/stream_pool.h"
#include "common/engine/buckets.h"
#include "common/kernels/cpu/batch.h"

namespace gradkv {

// Shards in host memory, for a worker with one GPU. The CPU's pass takes its turn in a bucket's
// stream as a kernel would, before a copy up. So nothing waits for it but that stream, and while it
// runs, the other stream copies. An average is made on the GPU, and needs no pass.
class Offload {
 public:
  // What it keeps on the GPU for a shard.
  //
  // A step starts from the caller's weights, which a script may have edited without a trace. The
  // shard's value is a copy of them, and the GPU sends them down again only if their digest differs
  // from the one that it took after the last step.
  struct Record {
    std::uint64_t digests[2];  // After the last step, and now.
    Norms norms;               // Of the average.
  };
  struct Notes {
    std::shared_ptr<Buffer> records;  // Of the keys of one Init.
    Record* on_gpu = nullptr;
    bool only_steps_write = false;  // Nothing else changes the value,
    bool mirrors = false;           // and one has.
  };

  // A bucket's piece of a shard.
  struct Part {
    const Bucket::Piece* piece;
    const Pass* pass;  // Over the whole shard.
    Notes* notes;
    const void* weights;   // On the GPU, of the whole shard. Null unless this is a training step.
    const void* gradient;  // On the GPU. Null if the pass has the held average.
    void* result;          // On the GPU. Null if nobody wants the new value.
  };

  Offload(const std::shared_ptr<Gpu>& gpu, int workers, std::optional<std::size_t> limit);

  StreamPool& memory() { return memory_; }

  // Passes that have not begun will not run. It waits for one that has.
  void Halt() noexcept;

  static std::vector<Notes> MakeNotes(std::size_t count, Pool& gpu_pool);

  // A bucket's parts of a reduce go through these two, which leave each average in its `result`
  // as well. A shard's later parts must come after the first one's MakeAverages.
  static void MakeAverages(std::span<const Part> parts, bool carries, Stream& stream,
                           Launcher& launcher);
  static void KeepAverages(std::span<const Part> parts, Stream& stream, Launcher& launcher);

  // Those of an update go through these three. A shard's later parts must come after the first
  // one's FetchEdits, and its last one's TakeDigests after all of its new weights.
  static void FetchEdits(std::span<const Part> parts, Launcher& launcher);
  void Update(std::span<const Part> parts, std::size_t column_bytes, Stream& stream);
  static void TakeDigests(std::span<const Part> parts, Launcher& launcher);

 private:
  struct Cpu {
    explicit Cpu(int threads) : batch(threads) {}

    std::mutex mu;
    CpuBatch batch;
    bool halted = false;
  };

  StreamPool memory_;
  std::shared_ptr<Cpu> cpu_;  // A stream may outlive a store that has failed.
};

}  // namespace gradkv
