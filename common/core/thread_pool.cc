#include "common/core/thread_pool.h"

#include <sched.h>

#include <algorithm>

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

int UsableCores() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof(set), &set) == 0) return CPU_COUNT(&set);
  return static_cast<int>(std::thread::hardware_concurrency());
}

int ThreadsPerWorker(int workers) {
  // The pass is bound by memory traffic, which few cores fill.
  constexpr int kMostByDefault = 16;
  constexpr int kMost = 1024;
  if (const std::optional<int> threads = GetEnvInt("GRADKV_THREADS")) {
    if (*threads >= 1 && *threads <= kMost) return *threads;
    throw MakeError(ErrorCode::kInvalidArgument, "GRADKV_THREADS is {}. Use 1 to {}, or unset it.",
                    *threads, kMost);
  }
  return std::clamp(UsableCores() / workers, 1, kMostByDefault);
}

}  // namespace gradkv
