#include "common/core/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <vector>

#include "tests/conformance/expect.h"

namespace gradkv {
namespace {

using namespace std::chrono_literals;

TEST(ThreadPool, RunsEachIndexOnceBeforeItReturns) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (std::size_t loop = 0; loop < 2000; ++loop) {
      std::vector<int> runs(loop % 40);
      pool.ForEach(runs.size(), [&](std::size_t i) { ++runs.at(i); });
      ASSERT_EQ(std::ranges::count(runs, 1), std::ssize(runs)) << threads << " threads";
    }
  }
}

TEST(ThreadPool, AllItsThreadsWorkAtOnce) {
  ThreadPool pool(4);
  EXPECT_EQ(pool.size(), 4);
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  for (int loop = 0; loop < 10; ++loop) {
    std::atomic<int> arrived = 0;
    pool.ForEach(4, [&](std::size_t) {
      ++arrived;
      while (arrived < 4 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      EXPECT_EQ(arrived, 4);
    });
  }
}

TEST(ThreadPool, APoolOfOneUsesTheCallersThread) {
  ThreadPool pool(1);
  std::vector<std::thread::id> ids(10);
  pool.ForEach(ids.size(), [&](std::size_t i) { ids[i] = std::this_thread::get_id(); });
  EXPECT_EQ(std::ranges::count(ids, std::this_thread::get_id()), 10);
}

TEST(ThreadsPerWorker, IsAShareOfTheCoresUnlessSet) {
  setenv("GRADKV_THREADS", "3", 1);
  EXPECT_EQ(ThreadsPerWorker(100), 3);
  for (const char* bad : {"0", "-2", "100000", "two", "2.5"}) {
    setenv("GRADKV_THREADS", bad, 1);
    conformance::ExpectError(ErrorCode::kInvalidArgument, {"GRADKV_THREADS", bad},
                             [] { ThreadsPerWorker(1); });
  }
  unsetenv("GRADKV_THREADS");
  const auto cores = static_cast<int>(std::thread::hardware_concurrency());
  EXPECT_LE(ThreadsPerWorker(1), cores);
  EXPECT_EQ(ThreadsPerWorker(cores + 1), 1);
}

}  // namespace
}  // namespace gradkv
