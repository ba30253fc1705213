#include "gpu_factories.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>

#include "client/backends/device/device_backend.h"
#include "common/core/text.h"
#include "common/device/device.h"
#include "harness.h"
#include "tests/fake_nvidia/census.h"

namespace gradkv::conformance {
namespace {

struct Inventory {
  int gpus = 0;
  bool real = false;
  std::array<char, 512> why_none = {};
};

// A child counts them, since a process that has started the driver cannot fork.
const Inventory& CudaGpus() {
  static const Inventory* const inventory = [] {
    auto* const shared = new (mmap(nullptr, sizeof(Inventory), PROT_READ | PROT_WRITE,
                                   MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Inventory;
    InAChild([shared] {
      try {
        shared->gpus = OpenCuda()->Count();
        shared->real = !fake::TakeCensus();
      } catch (const Error& error) {
        std::string_view(error.what()).copy(shared->why_none.data(), shared->why_none.size() - 1);
      }
    });
    return shared;
  }();
  return *inventory;
}

struct OwnGpu {
  std::shared_ptr<Gpu> gpu;
  std::unique_ptr<Stream> stream;
  std::shared_ptr<void> ballast = nullptr;
};

// The GPUs of this process's one rank, by index.
std::map<int, OwnGpu> own_gpus;

std::shared_ptr<void> Allocate(const std::shared_ptr<Gpu>& gpu, std::size_t bytes) {
  void* const data = gpu->Allocate(bytes);
  if (data == nullptr) throw std::bad_alloc();
  return {data, [gpu, bytes](void* held) { gpu->Free(held, bytes); }};
}

// https://github.com/pytorch/pytorch/issues/126381
void ExpectNothingLeftOnTheGpus() {
  std::uint64_t named = 0;
  for (const auto& [index, own] : own_gpus) named |= std::uint64_t{1} << index;
  own_gpus.clear();
  const std::optional<fake::Census> census = fake::TakeCensus();
  if (!census) return;  // The real driver does not say.
  EXPECT_EQ(census->ever_opened, named) << "a GPU that was not named got a context";
  EXPECT_EQ(census->objects, 0U);
  EXPECT_EQ(census->contexts, 0U);
}

// "local" offloads only for a framework. Under a name of its own it takes the whole suite.
void RegisterOffload() {
  static std::once_flag once;
  std::call_once(once, RegisterBackend, "offload", [](const StoreOptions& options) {
    return MakeOffloadBackend(options, options.devices.at(0));
  });
}

Factory OnGpus(const std::string& type, const std::string& kind, int workers, int devices,
               const std::function<int(int source)>& index_of) {
  const auto names = [=](int rank) {
    std::vector<std::string> own(static_cast<std::size_t>(devices));
    for (int i = 0; i < devices; ++i) {
      own[i] = kind + ":" + std::to_string(index_of((rank * devices) + i));
    }
    return own;
  };
  Factory factory{
      .name = type + "_" + kind + "_" + std::to_string(workers) + "x" + std::to_string(devices),
      .workers = workers,
      .devices = devices,
      .rank_order = type != "device" && type != "offload",
      .buckets = (type == "device" || type == "offload") && workers * devices > 1,
      .create = [=](StoreOptions options) {
        options.devices = names(options.rank.value_or(0));
        return Store::Create(type, options);
      }};
  if (type == "device") factory.places = names;
  factory.offloads = type == "offload";
  if (factory.offloads) RegisterOffload();
  return factory;
}

}  // namespace

Factory OnEmulated(const std::string& type, int workers, int devices, bool processes) {
  Factory factory = OnGpus(type, "emu", workers, devices, std::identity());
  factory.processes = processes;
  if (processes) factory.name += "_processes";
  return factory;
}

Factory OnCuda(const std::string& type, int workers, int devices, bool share_one_gpu) {
  // From the last GPU down, so that a stray context on GPU 0 shows.
  const auto index_of = [=](int source) {
    return CudaGpus().gpus - 1 - (share_one_gpu ? 0 : source);
  };
  Factory factory = OnGpus(type, "cuda", workers, devices, index_of);
  if (share_one_gpu) factory.name += "_one_gpu";
  factory.processes = true;
  factory.cuda_gpus = share_one_gpu ? 1 : workers * devices;
  factory.create = [=, create = factory.create](const StoreOptions& options) {
    const int rank = options.rank.value_or(0);
    // NCCL accepts it from ranks that seem to be on different hosts.
    if (share_one_gpu && type == "device") {
      setenv("NCCL_HOSTID", ("rank-" + std::to_string(rank)).c_str(), 1);
      setenv("NCCL_SOCKET_IFNAME", "lo", 1);
      setenv("NCCL_IB_DISABLE", "1", 1);
    }
    for (int device = 0; device < devices; ++device) {
      const int index = index_of((rank * devices) + device);
      const std::shared_ptr<Gpu> gpu = OpenCuda()->Open(index);
      own_gpus.emplace(index, OwnGpu{gpu, gpu->NewStream()});
    }
    return create(options);
  };
  factory.allocate = [=](int rank, int device, const Shape& shape, DType dtype) {
    const std::shared_ptr<Gpu>& gpu = own_gpus.at(index_of((rank * devices) + device)).gpu;
    Tensor tensor{{.dtype = dtype, .shape = shape, .device = gpu->device()}, nullptr};
    tensor.owner = Allocate(gpu, tensor.bytes());
    tensor.data = tensor.owner.get();
    return tensor;
  };
  // A push may still be reading the tensor on the default stream, which is the one it names.
  factory.copy = [](void* to, const void* from, std::size_t bytes) {
    for (const auto& [index, own] : own_gpus) own.gpu->CallerStream(nullptr)->Synchronize();
    Stream& stream = *own_gpus.begin()->second.stream;
    stream.Copy(to, from, bytes);
    stream.Synchronize();
  };
  factory.finish = ExpectNothingLeftOnTheGpus;
  return factory;
}

void NeedCudaGpus(int count) {
  if (count == 0 || CudaGpus().gpus >= count) return;
  const std::string why = CudaGpus().gpus == 0
                              ? CudaGpus().why_none.data()
                              : "it needs " + std::to_string(count) + " GPUs, and there are fewer";
  if (GetEnv("GRADKV_REQUIRE_GPU") == "1") FAIL() << "GRADKV_REQUIRE_GPU is set, and " << why;
  GTEST_SKIP() << why;
}

bool UsesRealGpus(const Factory& factory) { return factory.cuda_gpus > 0 && CudaGpus().real; }

// The fake driver needs no ballast: it runs nothing until somebody waits.
void CopyLate(const TensorView& to, const TensorView& from) {
  constexpr std::size_t kBytes = std::size_t{128} << 20;
  OwnGpu& own = own_gpus.at(to.device.index);
  const std::unique_ptr<Stream> stream = own.gpu->CallerStream(to.stream);
  if (!fake::TakeCensus()) {
    if (!own.ballast) own.ballast = Allocate(own.gpu, 2 * kBytes);
    auto* const ballast = static_cast<std::byte*>(own.ballast.get());
    for (int i = 0; i < 200; ++i) stream->Copy(ballast, ballast + kBytes, kBytes);
  }
  stream->Copy(to.data, from.data, to.bytes());
}

void AwaitStreamOf(const TensorView& tensor) {
  own_gpus.at(tensor.device.index).gpu->CallerStream(tensor.stream)->Synchronize();
}

}  // namespace gradkv::conformance
