#include "common/device/cuda/driver.h"

#include <cstdlib>

#include "common/device/device.h"

namespace gradkv {
namespace {

void* OpenDriverLibrary() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL); }

}  // namespace

bool CudaMayExist() { return OpenDriverLibrary() != nullptr; }

namespace cuda {
namespace {

Driver Start() {
  void* const handle = OpenDriverLibrary();
  if (handle == nullptr) {
    throw MakeError(
        ErrorCode::kUnavailable,
        "there is no NVIDIA driver ({}). Install it, start the container with its GPUs, "
        "or use the \"local\" backend.",
        dlerror());
  }
  const Driver driver{.library = {handle, "the NVIDIA driver"}};
  const CUresult result = driver.cuInit(0);
  if (result == CUDA_SUCCESS) return driver;
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  throw MakeError(
      ErrorCode::kUnavailable, "the NVIDIA driver {} ({}). {}",
      result == CUDA_ERROR_NO_DEVICE ? "sees no GPU" : "did not start", driver.Describe(result),
      visible != nullptr
          ? fmt::format("Check CUDA_VISIBLE_DEVICES, which is {}.", Quote(visible))
          : "Check nvidia-smi, and start workers before using CUDA, not by fork after.");
}

}  // namespace

std::string Driver::Describe(CUresult result) const {
  const char* name = nullptr;
  const char* text = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &text);
  if (name == nullptr || text == nullptr) return fmt::format("error {}", static_cast<int>(result));
  return fmt::format("{}: {}", name, text);
}

const Driver& TheDriver() {
  static const Driver driver = Start();
  return driver;
}

// A push fails only once the driver is gone, which the next call reports.
Context::Scope::Scope(const Context& context) noexcept
    : pushed_(TheDriver().cuCtxPushCurrent(context.context_) == CUDA_SUCCESS) {}

Context::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) TheDriver().cuCtxPopCurrent(&popped);
}

Context::Context(int index) : index_(index) {
  Check(TheDriver().cuDeviceGet(&device_, index), "find the GPU");
  Check(TheDriver().cuDevicePrimaryCtxRetain(&context_, device_), "open a context");
}

Context::~Context() { TheDriver().cuDevicePrimaryCtxRelease(device_); }

void Context::Check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  const bool full = result == CUDA_ERROR_OUT_OF_MEMORY;
  throw MakeError(full ? ErrorCode::kResourceExhausted : ErrorCode::kInternal,
                  "cuda:{}: could not {} ({}). {}", index_, action, TheDriver().Describe(result),
                  full ? "Free some memory, as with torch.cuda.empty_cache()."
                       : "An earlier kernel may be the cause; CUDA_LAUNCH_BLOCKING=1 shows which.");
}

}  // namespace cuda
}  // namespace gradkv
