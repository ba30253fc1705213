// What the store takes of each GPU, and what it says when that is too much.
#include <gmock/gmock.h>

#include <algorithm>

#include "fake_gpus.h"

namespace gradkv::conformance {
namespace {

using enum ErrorCode;
using testing::HasSubstr;

constexpr std::int64_t kFloatsInAMiB = 1 << 18;

TEST(Balance, OneHugeKeyAmongSmallOnesLoadsEightDevicesEvenly) {
  for (const Factory& factory : {OnEmulated("device", 1, 8), OnEmulated("device", 8, 1, true)}) {
    RunRanks(factory, [](Worker& w) {
      w.kv.SetOptimizer(RMSProp{});
      std::vector<Buffer> buffers;
      std::vector<Entry> entries;
      double elements = 0;
      for (int key = 0; key < 100; ++key) {
        const std::int64_t length = key == 40 ? 3'000'001 : 1 + (key * 997 % 9000);
        elements += static_cast<double>(length);
        const Buffer& buffer = buffers.emplace_back(w.New({length}));
        entries.push_back({key, buffer, buffer});
      }
      w.kv.Init(entries);
      for (int step = 0; step < 2; ++step) w.kv.PushPull(entries);

      Values own;
      for (const MemoryUsage& usage : w.kv.Memory()) {
        own.push_back(static_cast<double>(usage.peak));
        own.push_back(static_cast<double>(usage.optimizer_state));
      }
      Values peaks;
      double state = 0;
      for (const Values& theirs : w.Gather(own)) {
        for (std::size_t i = 0; i < theirs.size(); i += 2) {
          peaks.push_back(theirs[i]);
          state += theirs[i + 1];
        }
      }
      ASSERT_EQ(peaks.size(), 8U);
      EXPECT_LE(std::ranges::max(peaks), 1.02 * std::ranges::min(peaks));
      EXPECT_EQ(state, 4 * elements);
      const std::string report = w.kv.MemoryReport();
      for (const char* phrase : {"emu:0", "emu:7", "imbalance ratio 1.00", "emulated"}) {
        EXPECT_THAT(report, HasSubstr(phrase));
      }
      w.Sync();
    });
  }
}

// Each of the two GPUs has 8 MiB.
void ExpectShortagesExplained(const std::string& kind) {
  Store kv = Store::Create("device", {.devices = {kind + ":0", kind + ":1"}});
  std::vector<float> huge(40 * kFloatsInAMiB);
  ExpectError(kResourceExhausted,
              {"out of memory on " + kind + ":0", "asked for 20", "holds 0 B", "8.0 MiB is free",
               "on 6 such GPUs", "\"local\""},
              [&] { kv.Init("w", View(huge)); });

  std::vector<float> fits(10 * kFloatsInAMiB, 1);
  kv.Init("w", View(fits));
  ExpectError(kResourceExhausted, {"asked for 5", "need 30", "such GPUs"},
              [&] { kv.SetOptimizer(Adam{}); });
  ExpectError(kResourceExhausted, {"asked for 10", "pushpull does not"},
              [&] { kv.Push("w", View(fits)); });
  std::vector<float> out(fits.size());
  kv.Pull("w", View(out));
  EXPECT_TRUE(out == fits);
}

TEST(OutOfMemory, SaysWhatWasAskedHeldAndFreeAndWhatWouldFit) {
  InAChildWith({{"GRADKV_EMU_MEMORY", "8MiB"}}, [] { ExpectShortagesExplained("emu"); });
}

TEST_F(FakeGpus, AFullGpuIsExplainedInTheSameWay) {
  InAChildWith({{"FAKE_NVIDIA_MEMORY", "8388608"}}, [] { ExpectShortagesExplained("cuda"); });
}

TEST_F(FakeGpus, TheLedgerMatchesTheDriverAndTrimGivesMemoryBack) {
  static constexpr std::size_t kAbortFlags = 2 * sizeof(std::uint32_t);  // They are in no ledger.
  RunRanks(OnCuda("device", 1, 2), [](Worker& w) {
    w.kv.SetOptimizer(Adam{});
    w.Init("w", kLarge);
    w.Round("w", 1, kLarge);
    const std::vector<MemoryUsage> memory = w.kv.Memory();
    EXPECT_EQ(Census().device_bytes, memory[0].total + memory[1].total + kAbortFlags);
    EXPECT_GT(w.kv.Trim(), 0U);
    EXPECT_EQ(Census().device_bytes, (3U * 4 * kLarge) + kAbortFlags);
    w.kv.Close();
    EXPECT_EQ(Census().device_bytes, 0U);
  });
}

TEST_F(FakeGpus, LocalHoldsPinnedHostMemoryAndNoneOfAGpus) {
  RunRanks(OnCuda("local", 1, 2), [](Worker& w) {
    w.kv.SetOptimizer(Adam{});
    w.Init("w", kLarge);
    w.Round("w", 1, kLarge);
    EXPECT_EQ(Census().device_bytes, 0U);
    EXPECT_GE(Census().pinned_bytes, 2U * 4 * kLarge);
    ASSERT_EQ(w.kv.Memory().size(), 1U);
    EXPECT_EQ(w.kv.Memory()[0].place, "host");
  });
}

}  // namespace
}  // namespace gradkv::conformance
