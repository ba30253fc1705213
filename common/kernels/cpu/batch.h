#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "common/core/thread_pool.h"
#include "common/kernels/pass.h"
#include "gradkv/experimental.h"

namespace gradkv {

// Passes and copies that do not depend on each other, run as one parallel loop. Large ones are
// cut and small ones grouped, so threads get even work whatever the keys' sizes.
class CpuBatch {
 public:
  explicit CpuBatch(int threads) : threads_(threads) {}

  int threads() const { return threads_.size(); }

  // Takes `pass` with these gradients and outs in place of its own. The spans need not last.
  // With `norms` it adds those of the float32 result there, read while that is still in the cache.
  void AddPass(const Pass& pass, std::span<const void* const> gradients,
               std::span<void* const> outs, Norms* norms = nullptr);
  void AddCopy(void* to, const void* from, std::size_t bytes);

  // True once there is enough to keep every thread busy. Stopping here publishes results early,
  // and keeps the wait for a failure or for Ctrl-C short.
  bool Full() const;

  // Runs all that was added, and empties the batch.
  void Run();

 private:
  struct Job {
    Pass pass;
    std::size_t first_gradient = 0;
    std::size_t first_out = 0;
    Norms* norms = nullptr;
  };
  struct Piece {
    std::size_t job;  // kCopy for a copy, whose range is in bytes.
    std::size_t begin;
    std::size_t end;
    void* to;
    const void* from;
    std::size_t part = 0;  // Its place in `norms_`, if its job has norms.
  };

  void AddPieces(Piece whole, std::size_t element_bytes);
  void RunTask(std::size_t task);

  ThreadPool threads_;
  std::vector<Job> jobs_;
  std::vector<const void*> gradients_;
  std::vector<void*> outs_;
  std::vector<Piece> pieces_;
  std::vector<std::pair<Norms*, Norms>> norms_;  // Added up in order, whatever the threads do.
  std::vector<std::size_t> task_starts_;         // A task is a run of pieces that one thread takes.
  std::size_t task_bytes_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace gradkv
