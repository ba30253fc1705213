// Which GPUs a store takes, why it cannot have one, and what `auto` makes of that.
#include <gmock/gmock.h>

#include "common/memory/pool.h"
#include "fake_gpus.h"

namespace gradkv::conformance {
namespace {

using enum ErrorCode;
using testing::HasSubstr;

void ExpectAbsent(Variables variables, const std::vector<std::string>& devices,
                  const std::vector<std::string>& phrases) {
  InAChildWith(variables, [&] {
    ExpectError(kUnavailable, phrases, [&] { Store::Create("device", {.devices = devices}); });
    EXPECT_EQ(Census().contexts, 0U);
  });
}

TEST(AbsentGpu, WithNoDriverTheWayOutIsLocal) {
  if (CudaMayExist()) GTEST_SKIP() << "this machine has a driver";
  ExpectAbsent({}, {}, {"\"local\" backend"});
}

TEST(AbsentGpu, ThereAreOnlySoManyEmulatedOnes) {
  ExpectAbsent({}, {"emu:5000"}, {"no emu:5000", "emu:1023"});
}

TEST_F(FakeGpus, EachReasonForAnAbsentGpuIsGiven) {
  ExpectAbsent({{"FAKE_NVIDIA_GPUS", "0"}}, {}, {"sees no GPU", "CUDA_ERROR_NO_DEVICE"});
  ExpectAbsent({{"CUDA_VISIBLE_DEVICES", ""}}, {}, {"sees no GPU", "CUDA_VISIBLE_DEVICES"});
  ExpectAbsent({{"FAKE_NVIDIA_INIT_ERROR", "803"}}, {}, {"did not start", "DRIVER_MISMATCH"});
  ExpectAbsent({{"FAKE_NVIDIA_INIT_ERROR", "12345"}}, {}, {"did not start", "error 12345"});
  ExpectAbsent({}, {"cuda:1", "cuda:4"}, {"no cuda:4", "sees 4 GPUs"});
  ExpectAbsent({{"FAKE_NVIDIA_LOAD_ERROR", "209"}}, {"cuda:1"},
               {"cuda:1 cannot run", "NO_BINARY_FOR_GPU", "GRADKV_CUDA_ARCHITECTURES"});
  ExpectAbsent({{"GRADKV_NCCL", "/no/such/libnccl.so"}}, {}, {"need NCCL", "/no/such/libnccl.so"});
  ExpectAbsent({{"GRADKV_NCCL", "libm.so.6"}}, {}, {"too old", "ncclGetVersion"});
  ExpectAbsent({{"FAKE_NVIDIA_NCCL_VERSION", "22606"}}, {}, {"version 2.26", "2.27 or newer"});
  InAChild([] {
    OpenCuda();
    ExpectAbsent({}, {}, {"fork"});
  });
}

TEST_F(FakeGpus, ALoneWorkerTakesEveryGpuAndOneGpuNeedsNoNccl) {
  InAChild([] { EXPECT_EQ(Store::Create("device").Memory().size(), 4U); });
  InAChildWith({{"FAKE_NVIDIA_GPUS", "1"}, {"GRADKV_NCCL", "/no/such/libnccl.so"}},
               [] { EXPECT_EQ(Store::Create("device").Memory().size(), 1U); });
}

TEST_F(FakeGpus, SeveralWorkersEachTakeTheGpuOfTheirRank) {
  const auto create = [](const StoreOptions& options) { return Store::Create("device", options); };
  RunRanks({.name = "", .workers = 3, .processes = true, .create = create},
           [](Worker& w) { EXPECT_EQ(Census().ever_opened, std::uint64_t{1} << w.rank()); });
}

TEST_F(FakeGpus, ATensorOnAGpuThatWasNotNamedIsRefusedWithoutAContext) {
  for (const char* type : {"device", "local"}) {
    InAChild([type] {
      Store kv = Store::Create(type, {.devices = {"cuda:2"}});
      float never_read = 0;
      const TensorView stray{.data = &never_read, .shape = {1}, .device = {Device::Kind::kCuda, 0}};
      ExpectError(kInvalidArgument, {"cuda:0", "cuda:2"}, [&] { kv.Init("w", stray); });
      EXPECT_EQ(Census().ever_opened, 0b100U);
    });
  }
}

// One key of 1 MiB, on each of these GPUs or else on the host.
void ExpectAutoChooses(const std::string& type, const std::string& reason,
                       const StoreOptions& options, const std::vector<int>& gpus = {}) {
  std::vector<float> host(1 << 18, 1);
  std::vector<gradkv::Buffer> memory;
  Tensors tensors = gpus.empty() ? Tensors(View(host)) : Tensors();
  for (const int index : gpus) {
    const std::shared_ptr<Gpu> gpu = OpenCuda()->Open(index);
    tensors.push_back(View(host));
    TensorView& tensor = tensors.back();
    const auto pool = std::make_shared<Pool>(gpu->name(), gpu, std::nullopt);
    tensor.data = memory.emplace_back(pool->Allocate(tensor.bytes(), Purpose::kWeights)).data();
    tensor.device = gpu->device();
    gpu->CallerStream(nullptr)->Copy(tensor.data, host.data(), tensor.bytes());
  }
  testing::internal::CaptureStderr();
  Store kv = Store::Create("auto", options);
  kv.Init("w", tensors);
  kv.Init("later", tensors);
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_EQ(kv.type(), type);
  EXPECT_THAT(log, HasSubstr("auto chose \"" + type + '"'));
  EXPECT_THAT(log, HasSubstr(reason));
  const bool faulty = reason == "need NCCL" || reason == "cannot run";
  EXPECT_EQ(log.find("[warning]") != log.npos, faulty) << log;
  EXPECT_EQ(log.find("auto chose"), log.rfind("auto chose")) << log;
  kv.Push("w", tensors);
  kv.Pull("w", View(host));
  EXPECT_EQ(host.back(), static_cast<float>(tensors.size()));
}

TEST(Auto, TakesLocalForHostTensorsAndDeviceWhereTheShardsFit) {
  InAChild([] {
    ExpectAutoChooses("local", CudaMayExist() ? "on the host" : "no GPU", {});
    ExpectAutoChooses("device", "(emulated)", {.devices = {"emu:0", "emu:1"}});
  });
  InAChildWith({{"GRADKV_EMU_MEMORY", "1MiB"}},
               [] { ExpectAutoChooses("local", "shards need", {.devices = {"emu:0", "emu:1"}}); });
}

TEST_F(FakeGpus, AutoFollowsTheTensors) {
  InAChild([] {
    ExpectAutoChooses("local", "on the host", {});
    EXPECT_EQ(Census().ever_opened, 0U);
    ExpectAutoChooses("device", "on 2 GPUs", {}, {1, 3});
    EXPECT_EQ(Census().ever_opened, 0b1010U);
    EXPECT_EQ(Census().contexts, 0U);
  });
}

TEST_F(FakeGpus, AutoFallsBackToLocalAndSaysWhy) {
  InAChildWith({{"FAKE_NVIDIA_MEMORY", "2097152"}},
               [] { ExpectAutoChooses("local", "shards need", {}, {0, 1}); });
  InAChildWith({{"GRADKV_NCCL", "/no/such/libnccl.so"}},
               [] { ExpectAutoChooses("local", "need NCCL", {}, {0, 1}); });
  InAChildWith({{"FAKE_NVIDIA_LOAD_ERROR", "209"}},
               [] { ExpectAutoChooses("local", "cannot run", {}, {0}); });
}

TEST_F(FakeGpus, AutoTakesDeviceOnlyForRanksWithGpusOfTheirOwn) {
  for (const bool share : {false, true}) {
    RunRanks(OnCuda("auto", 2, 1, share), [share](Worker& w) {
      w.Init("w", kLarge);
      EXPECT_EQ(w.kv.type(), share ? "local" : "device");
      EXPECT_TRUE(Same(w.Round("w", 1, kLarge), w.Total(1, kLarge)));
    });
  }
}

}  // namespace
}  // namespace gradkv::conformance
