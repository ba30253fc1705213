#include "common/core/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <fstream>

#include "common/core/cgroup.h"
#include "common/core/error.h"
#include "common/core/text.h"
#include "common/core/thread.h"

namespace gradkv {

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) {
    helpers_.push_back(StartThread([this](const std::stop_token& stop) { Help(stop); }));
  }
}

void ThreadPool::ForEach(std::size_t count, const std::function<void(std::size_t)>& body) {
  if (count == 0) return;
  const std::size_t wanted = std::min(count - 1, helpers_.size());
  {
    const std::scoped_lock lock(mu_);
    body_ = &body;
    count_ = count;
    next_ = 0;
    wanted_ = wanted;
  }
  for (std::size_t i = 0; i < wanted; ++i) work_.notify_one();
  Drain();
  std::unique_lock lock(mu_);
  wanted_ = 0;  // A helper that is slow to wake is not waited for.
  idle_.wait(lock, [this] { return busy_ == 0; });
}

void ThreadPool::Help(const std::stop_token& stop) {
  std::unique_lock lock(mu_);
  while (work_.wait(lock, stop, [this] { return wanted_ > 0; })) {
    --wanted_;
    ++busy_;
    lock.unlock();
    Drain();
    lock.lock();
    if (--busy_ == 0) idle_.notify_one();
  }
}

void ThreadPool::Drain() {
  for (std::size_t i = next_++; i < count_; i = next_++) (*body_)(i);
}

int UsableCores(const std::filesystem::path& root) {
  cpu_set_t set;
  std::size_t cores = sched_getaffinity(0, sizeof(set), &set) == 0
                          ? static_cast<std::size_t>(CPU_COUNT(&set))
                          : std::thread::hardware_concurrency();
  for (const std::filesystem::path& group : CgroupFolders(root, "cpu")) {
    std::size_t quota = ReadCount(group / "cpu.cfs_quota_us").value_or(0);
    std::size_t period = ReadCount(group / "cpu.cfs_period_us").value_or(0);
    std::ifstream(group / "cpu.max") >> quota >> period;  // Version 2 has both in one file.
    if (quota > 0 && period > 0) cores = std::min(cores, (quota + period - 1) / period);
  }
  return static_cast<int>(cores);
}

int ThreadsPerWorker(int workers, int limit) {
  if (const std::optional<int> threads = GetEnvInt("GRADKV_THREADS")) {
    if (*threads >= 1 && *threads <= kMostThreads) return *threads;
    throw MakeError(ErrorCode::kInvalidArgument, "GRADKV_THREADS is {}. Use 1 to {}, or unset it.",
                    *threads, kMostThreads);
  }
  return std::clamp(UsableCores() / workers, 1, limit);
}

}  // namespace gradkv
