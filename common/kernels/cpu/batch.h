#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "common/core/thread_pool.h"
#include "common/kernels/pass.h"

namespace gradkv {

// Passes and copies that do not depend on each other, run as one parallel loop. Large ones are
// cut and small ones grouped, so threads get even work whatever the keys' sizes.
class CpuBatch {
 public:
  explicit CpuBatch(int threads) : threads_(threads) {}

  // Takes `pass` with these gradients and outs in place of its own. The spans need not last.
  void AddPass(const Pass& pass, std::span<const void* const> gradients,
               std::span<void* const> outs);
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
  };
  struct Piece {
    std::size_t job;  // kCopy for a copy, whose range is in bytes.
    std::size_t begin;
    std::size_t end;
    void* to;
    const void* from;
  };

  void AddPieces(Piece whole, std::size_t element_bytes);
  void RunTask(std::size_t task) const;

  ThreadPool threads_;
  std::vector<Job> jobs_;
  std::vector<const void*> gradients_;
  std::vector<void*> outs_;
  std::vector<Piece> pieces_;
  std::vector<std::size_t> task_starts_;  // A task is a run of pieces that one thread takes.
  std::size_t task_bytes_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace gradkv
