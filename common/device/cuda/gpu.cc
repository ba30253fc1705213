#include "common/device/cuda/gpu.h"

#include <spdlog/fmt/ranges.h>

#include <array>
#include <bit>
#include <fstream>
#include <tuple>
#include <utility>

#include "common/core/affinity.h"
#include "common/core/text.h"
#include "common/memory/host_memory.h"

// The kernels, for every architecture that was built.
asm(".pushsection .rodata\n"
    ".balign 16\n"
    "gradkv_kernels:\n"
    ".incbin \"" GRADKV_FATBIN
    "\"\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const char gradkv_kernels[];

namespace gradkv::cuda {
namespace {

using Scope = Context::Scope;

CUdeviceptr Address(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(std::shared_ptr<CudaGpu> gpu) : gpu_(std::move(gpu)) {
    const Scope scope(gpu_->context());
    gpu_->context().Check(TheDriver().cuEventCreate(&handle_, CU_EVENT_DISABLE_TIMING),
                          "make an event");
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  ~CudaEvent() override {
    const Scope scope(gpu_->context());
    TheDriver().cuEventDestroy(handle_);
  }

  bool Done() override {
    const Scope scope(gpu_->context());
    // Otherwise a query would break any graph that another thread is capturing.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    TheDriver().cuThreadExchangeStreamCaptureMode(&mode);
    const CUresult result = TheDriver().cuEventQuery(handle_);
    TheDriver().cuThreadExchangeStreamCaptureMode(&mode);
    if (result != CUDA_ERROR_NOT_READY) gpu_->context().Check(result, "finish queued work");
    return result == CUDA_SUCCESS;
  }

  void Synchronize() override {
    const Scope scope(gpu_->context());
    gpu_->context().Check(TheDriver().cuEventSynchronize(handle_), "finish queued work");
  }

  CUevent handle() const { return handle_; }

 private:
  const std::shared_ptr<CudaGpu> gpu_;
  CUevent handle_ = nullptr;
};

class PinnedMemory final : public MemorySource {
 public:
  explicit PinnedMemory(std::shared_ptr<CudaGpu> gpu)
      : gpu_(std::move(gpu)), cores_(gpu_->NearbyCores()) {}

  void* Allocate(std::size_t bytes) override {
    if (!HostHasRoomFor(bytes)) return nullptr;
    const OnCores near(cores_);
    const Scope scope(gpu_->context());
    void* data = nullptr;
    const CUresult result = TheDriver().cuMemHostAlloc(
        &data, bytes == 0 ? 1 : bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    gpu_->context().Check(result, "allocate pinned memory");
    return data;
  }

  void Free(void* data, std::size_t /*bytes*/) noexcept override {
    const Scope scope(gpu_->context());
    TheDriver().cuMemFreeHost(data);
  }

  std::size_t FreeBytes() override { return AvailableHostBytes(); }

 private:
  const std::shared_ptr<CudaGpu> gpu_;
  const std::string cores_;
};

struct MemoryInfo {
  std::size_t free = 0;
  std::size_t total = 0;
};

MemoryInfo ReadMemory(const Context& context) {
  const Scope scope(context);
  MemoryInfo info;
  context.Check(TheDriver().cuMemGetInfo(&info.free, &info.total), "read the free memory");
  return info;
}

std::string VersionName(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace

CudaGpu::~CudaGpu() {
  const Scope scope(context_);
  if (module_ != nullptr) TheDriver().cuModuleUnload(module_);
}

std::string CudaGpu::uuid() const {
  CUuuid uuid = {};
  context_.Check(TheDriver().cuDeviceGetUuid(&uuid, context_.device()), "read the UUID");
  return fmt::format("{:02x}", fmt::join(std::bit_cast<std::array<std::uint8_t, 16>>(uuid), ""));
}

std::size_t CudaGpu::TotalBytes() { return ReadMemory(context_).total; }

std::size_t CudaGpu::FreeBytes() { return ReadMemory(context_).free; }

void* CudaGpu::Allocate(std::size_t bytes) {
  const Scope scope(context_);
  CUdeviceptr address = 0;
  const CUresult result = TheDriver().cuMemAlloc(&address, bytes == 0 ? 1 : bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  context_.Check(result, "allocate memory");
  return std::bit_cast<void*>(address);
}

void CudaGpu::Free(void* data, std::size_t /*bytes*/) noexcept {
  const Scope scope(context_);
  TheDriver().cuMemFree(Address(data));
}

void CudaGpu::LoadKernels() {
  const std::scoped_lock lock(load_mu_);
  if (module_ != nullptr) return;
  const Driver& driver = TheDriver();
  const Scope scope(context_);
  const CUresult result = driver.cuModuleLoadData(&module_, gradkv_kernels);
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY) {
    int version = 0;
    driver.cuDriverGetVersion(&version);
    throw MakeError(ErrorCode::kUnavailable,
                    "{} cannot run gradkv's kernels ({}). They were built by CUDA {} for compute "
                    "capabilities {}, and the driver is for CUDA {}. Upgrade the driver, or build "
                    "gradkv with an older toolkit or other GRADKV_CUDA_ARCHITECTURES.",
                    name(), driver.Describe(result), VersionName(CUDA_VERSION),
                    GRADKV_CUDA_ARCHITECTURES, VersionName(version));
  }
  context_.Check(result, "load the kernels");
  for (const auto& [function, name] :
       {std::pair(&update_, "gradkv_update"), std::pair(&narrow_update_, "gradkv_narrow_update"),
        std::pair(&move_, "gradkv_move"), std::pair(&short_move_, "gradkv_short_move")}) {
    context_.Check(driver.cuModuleGetFunction(function, module_, name), "load a kernel");
  }
}

// Non-blocking, or every use of the default stream would wait for a collective.
std::unique_ptr<Stream> CudaGpu::NewStream() {
  const Scope scope(context_);
  CUstream handle = nullptr;
  context_.Check(TheDriver().cuStreamCreate(&handle, CU_STREAM_NON_BLOCKING), "make a stream");
  return std::make_unique<CudaStream>(shared_from_this(), handle, /*owned=*/true);
}

std::unique_ptr<Stream> CudaGpu::CallerStream(void* handle) {
  return std::make_unique<CudaStream>(shared_from_this(), static_cast<CUstream>(handle),
                                      /*owned=*/false);
}

std::shared_ptr<void> CudaGpu::Pin(void* data, std::size_t bytes) {
  const Scope scope(context_);
  context_.Check(TheDriver().cuMemHostRegister(data, bytes, CU_MEMHOSTREGISTER_PORTABLE),
                 "pin host memory");
  return {data, [gpu = shared_from_this()](void* pinned) {
            const Scope unpinning(gpu->context());
            TheDriver().cuMemHostUnregister(pinned);
          }};
}

std::shared_ptr<MemorySource> CudaGpu::HostMemory() {
  return std::make_shared<PinnedMemory>(shared_from_this());
}

std::string CudaGpu::NearbyCores() const {
  std::array<char, 32> address = {};
  context_.Check(TheDriver().cuDeviceGetPCIBusId(address.data(), address.size(), context_.device()),
                 "read the PCI address");
  std::string cores;
  std::ifstream("/sys/bus/pci/devices/" + Lower(address.data()) + "/local_cpulist") >> cores;
  return cores;
}

CudaStream::CudaStream(std::shared_ptr<CudaGpu> gpu, CUstream handle, bool owned)
    : gpu_(std::move(gpu)), context_(gpu_->context()), handle_(handle), owned_(owned) {}

CudaStream::~CudaStream() {
  if (!owned_) return;
  const Scope scope(context_);
  TheDriver().cuStreamDestroy(handle_);
}

void CudaStream::Copy(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  const Scope scope(context_);
  context_.Check(TheDriver().cuMemcpyAsync(Address(to), Address(from), bytes, handle_),
                 "queue a copy");
}

void CudaStream::Launch(const UpdateLaunch& launch) {
  Launch(IsNarrow(launch.tasks[0]) ? gpu_->narrow_update_ : gpu_->update_, launch.blocks, &launch);
}

void CudaStream::Launch(const MoveLaunch& launch) {
  if (launch.count > ShortMoveLaunch::kCapacity) return Launch(gpu_->move_, launch.blocks, &launch);
  ShortMoveLaunch few = {};
  CopyTasks(launch, few);
  Launch(gpu_->short_move_, few.blocks, &few);
}

void CudaStream::Launch(CUfunction kernel, unsigned blocks, const void* table) {
  const Scope scope(context_);
  void* parameter = const_cast<void*>(table);
  context_.Check(TheDriver().cuLaunchKernel(kernel, blocks, 1, 1, kBlockThreads, 1, 1,
                                            /*sharedMemBytes=*/0, handle_, &parameter, nullptr),
                 "launch a kernel");
}

void CudaStream::Call(std::function<void()> work) {
  using Work = std::function<void()>;
  auto queued = std::make_unique<Work>(std::move(work));
  const auto run = [](void* taken) { (*std::unique_ptr<Work>(static_cast<Work*>(taken)))(); };
  const Scope scope(context_);
  context_.Check(TheDriver().cuLaunchHostFunc(handle_, run, queued.get()), "queue the CPU's work");
  std::ignore = queued.release();
}

std::shared_ptr<Event> CudaStream::Record() {
  auto event = std::make_shared<CudaEvent>(gpu_);
  const Scope scope(context_);
  context_.Check(TheDriver().cuEventRecord(event->handle(), handle_), "record an event");
  return event;
}

void CudaStream::Wait(const Event& event) {
  const Scope scope(context_);
  context_.Check(TheDriver().cuStreamWaitEvent(
                     handle_, static_cast<const CudaEvent&>(event).handle(), CU_EVENT_WAIT_DEFAULT),
                 "queue a wait");
}

}  // namespace gradkv::cuda
