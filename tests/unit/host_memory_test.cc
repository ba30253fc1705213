#include "common/memory/host_memory.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <limits>
#include <string>

#include "common/core/thread_pool.h"

namespace gradkv {
namespace {

namespace fs = std::filesystem;

// A made-up /proc and /sys, on a host with 1,024,000 bytes available.
class HostMemory : public testing::Test {
 protected:
  void SetUp() override {
    Write("proc/meminfo", "MemTotal:  4000 kB\nMemFree:  10 kB\nMemAvailable:  1000 kB\n");
  }
  void TearDown() override { fs::remove_all(root); }

  void Write(const std::string& path, const std::string& text) const {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }

  void Group(const std::string& path, const std::string& limit, const std::string& used) const {
    Write("sys/fs/cgroup/" + path + "memory.max", limit + "\n");
    Write("sys/fs/cgroup/" + path + "memory.current", used + "\n");
  }

  fs::path root = fs::path(testing::TempDir()) / ("gradkv-root-" + std::to_string(getpid()));
};

TEST_F(HostMemory, IsUnlimitedWhenNothingCanBeRead) {
  EXPECT_EQ(AvailableHostBytes(root / "absent"), std::numeric_limits<std::size_t>::max());
}

TEST_F(HostMemory, IsTheHostsWhenNoGroupIsTighter) {
  EXPECT_EQ(AvailableHostBytes(root), 1'024'000U);
  Write("proc/self/cgroup", "0::/a/b\n");
  Group("a/", "9000000", "100");
  Group("a/b/", "max", "100");
  EXPECT_EQ(AvailableHostBytes(root), 1'024'000U);
}

TEST_F(HostMemory, IsTheLeastRoomOfAnyEnclosingGroup) {
  Write("proc/self/cgroup", "0::/job/step\n");
  Group("job/", "5000", "4000");
  Group("job/step/", "3000", "500");
  Group("other/", "10", "0");
  EXPECT_EQ(AvailableHostBytes(root), 1000U);
  Group("job/step/", "3000", "2500");
  EXPECT_EQ(AvailableHostBytes(root), 500U);
}

TEST_F(HostMemory, SeesAContainersLimitAtTheRootOfTheMount) {
  Group("", "5000", "1000");
  for (const char* groups : {"0::/\n", "0::/docker/not-mounted\n"}) {
    Write("proc/self/cgroup", groups);
    EXPECT_EQ(AvailableHostBytes(root), 4000U) << groups;
  }
}

TEST_F(HostMemory, CountsThePageCacheAsFree) {
  Write("proc/self/cgroup", "0::/\n");
  Group("", "5000", "4900");
  Write("sys/fs/cgroup/memory.stat",
        "anon 1900\nfile 3500\ninactive_file 2000\nactive_file 1000\n");
  EXPECT_EQ(AvailableHostBytes(root), 3100U);
}

TEST_F(HostMemory, IsZeroInAGroupPastItsLimit) {
  Write("proc/self/cgroup", "0::/\n");
  Group("", "5000", "6000");
  EXPECT_EQ(AvailableHostBytes(root), 0U);
}

TEST_F(HostMemory, ReadsTheMemoryControllerOfVersionOneAndNoOther) {
  Write("proc/self/cgroup", "5:cpu,cpuacct:/memory\n4:memory:/job\n0::/\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  Write("sys/fs/cgroup/memory/memory/memory.limit_in_bytes", "1\n");
  Write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "5000\n");
  Write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "3000\n");
  Write("sys/fs/cgroup/memory/job/memory.stat",
        "active_file 1\ntotal_inactive_file 200\ntotal_active_file 100\n");
  EXPECT_EQ(AvailableHostBytes(root), 2300U);
}

TEST_F(HostMemory, TotalIsTheLeastOfRamAndEveryLimitWhateverIsInUse) {
  EXPECT_EQ(TotalHostBytes(root / "absent"), std::numeric_limits<std::size_t>::max());
  Write("proc/self/cgroup", "0::/job/step\n");
  Group("job/", "9000000", "8000000");
  Group("job/step/", "max", "100");
  EXPECT_EQ(TotalHostBytes(root), 4'096'000U);
  Group("job/", "5000", "4000");
  EXPECT_EQ(TotalHostBytes(root), 5000U);
  Write("proc/self/cgroup", "4:memory:/job\n");
  Write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "7000\n");
  EXPECT_EQ(TotalHostBytes(root), 7000U);
}

TEST_F(HostMemory, MemoryHighIsALimitToo) {
  Write("proc/self/cgroup", "0::/job\n");
  Group("job/", "max", "1000");
  Write("sys/fs/cgroup/job/memory.high", "5000\n");
  EXPECT_EQ(TotalHostBytes(root), 5000U);
  EXPECT_EQ(AvailableHostBytes(root), 4000U);
}

TEST_F(HostMemory, ACpuQuotaBoundsTheCores) {
  const int all = UsableCores(root);
  Write("proc/self/cgroup", "0::/job/step\n");
  Write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  EXPECT_EQ(UsableCores(root), all);
  Write("sys/fs/cgroup/job/cpu.max", "50000 100000\n");
  EXPECT_EQ(UsableCores(root), 1);

  Write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job\n");
  Write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(UsableCores(root), all);
  Write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(UsableCores(root), 1);
}

}  // namespace
}  // namespace gradkv
