#include "common/kernels/cpu/batch.h"

#include <gtest/gtest.h>

#include <array>
#include <numeric>
#include <vector>

#include "common/optim/optimizer.h"

namespace gradkv {
namespace {

// SGD from zero at lr 1, so an element that is run twice, or not at all, shows.
struct Job {
  explicit Job(std::size_t size) : gradient(size), value(size), out(size), copy(size) {
    std::iota(gradient.begin(), gradient.end(), static_cast<float>(size));
  }

  void AddTo(CpuBatch& batch) {
    Pass pass;
    pass.step = MakeStep(SGD{.lr = 1}, 1);
    pass.size = value.size();
    pass.weights = pass.value = value.data();
    batch.AddPass(pass, std::array<const void*, 2>{gradient.data(), gradient.data()},
                  std::array<void*, 1>{out.data()});
    batch.AddCopy(copy.data(), gradient.data(), gradient.size() * sizeof(float));
  }

  bool Ran(int times) const {
    std::vector<float> expected = gradient;
    for (float& x : expected) x *= static_cast<float>(-2 * times);
    return value == expected && out == expected && copy == gradient;
  }

  std::vector<float> gradient, value, out, copy;
};

TEST(CpuBatch, RunsEveryElementOfLargeAndSmallJobsOnce) {
  for (const int threads : {1, 3}) {
    std::vector<Job> jobs;
    for (const std::size_t size : {0U, 1U, 65535U, 65536U, 65537U, 0U, 300001U}) {
      jobs.emplace_back(size);
    }
    for (std::size_t size = 1; size < 500; ++size) jobs.emplace_back(size);
    CpuBatch batch(threads);
    for (int run = 1; run <= 2; ++run) {
      for (Job& job : jobs) job.AddTo(batch);
      batch.Run();
      batch.Run();  // It is empty now.
      for (const Job& job : jobs) ASSERT_TRUE(job.Ran(run)) << job.value.size();
    }
  }
}

TEST(CpuBatch, IsFullWithEnoughWorkForItsThreadsAndUntilItRuns) {
  CpuBatch narrow(1);
  CpuBatch wide(8);
  Job job(1 << 20);
  EXPECT_FALSE(narrow.Full());
  job.AddTo(narrow);
  job.AddTo(wide);
  EXPECT_TRUE(narrow.Full());
  EXPECT_FALSE(wide.Full());
  narrow.Run();
  EXPECT_FALSE(narrow.Full());
}

}  // namespace
}  // namespace gradkv
