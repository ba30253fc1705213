#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace gradkv {

// A parallel loop. OpenMP would share its threads and settings with PyTorch, and hang after fork.
class ThreadPool {
 public:
  // `threads` counts the caller, so a pool of one starts none.
  explicit ThreadPool(int threads);

  int size() const { return static_cast<int>(helpers_.size()) + 1; }

  // Runs body(0) to body(count - 1), which may not throw. One caller at a time.
  void ForEach(std::size_t count, const std::function<void(std::size_t)>& body);

 private:
  void Help(const std::stop_token& stop);
  void Drain();

  std::mutex mu_;
  std::condition_variable_any work_;
  std::condition_variable idle_;
  const std::function<void(std::size_t)>* body_ = nullptr;
  std::size_t count_ = 0;
  std::atomic<std::size_t> next_ = 0;
  std::size_t wanted_ = 0;  // Helpers that may still join the current loop.
  std::size_t busy_ = 0;
  std::vector<std::jthread> helpers_;
};

// Those that this process may run on, but no more than its cgroups' quota of time, rounded up.
int UsableCores(const std::filesystem::path& root = "/");

// Threads for one of `workers` processes on this host: GRADKV_THREADS, else its share of the cores.
// The pass is bound by memory traffic, which few cores fill, so that share has a limit.
inline constexpr int kMostThreads = 1024;
int ThreadsPerWorker(int workers, int limit = 16);

}  // namespace gradkv
