#include <cstdlib>

#include "common/device/cuda/collectives.h"
#include "common/device/cuda/gpu.h"

namespace gradkv {
namespace cuda {
namespace {

class CudaPlatform final : public Platform {
 public:
  CudaPlatform() {
    const CUresult result = TheDriver().cuDeviceGetCount(&count_);
    if (result == CUDA_SUCCESS && count_ > 0) return;
    throw MakeError(ErrorCode::kUnavailable,
                    "the NVIDIA driver lists no GPU ({}). Check nvidia-smi, and start workers "
                    "before using CUDA, not by fork after.",
                    TheDriver().Describe(result));
  }

  std::shared_ptr<Gpu> Open(int index) override {
    if (index >= 0 && index < count_) return std::make_shared<CudaGpu>(index);
    const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
    throw MakeError(
        ErrorCode::kUnavailable,
        "there is no cuda:{}: this process sees {} GPU{}{}. Use a lower index.", index, count_,
        count_ == 1 ? "" : "s",
        visible == nullptr ? "" : fmt::format(", as CUDA_VISIBLE_DEVICES is {}", Quote(visible)));
  }

  int Count() override { return count_; }
  void LoadCollectives() override { LoadNccl(); }
  std::string NewCommunicatorId() override { return NewNcclId(); }

  std::unique_ptr<Communicator> Connect(std::string_view id,
                                        std::span<const std::shared_ptr<Gpu>> gpus, int first,
                                        int size) override {
    return ConnectNccl(id, gpus, first, size);
  }

 private:
  int count_ = 0;
};

}  // namespace
}  // namespace cuda

std::shared_ptr<Platform> OpenCuda() { return std::make_shared<cuda::CudaPlatform>(); }

}  // namespace gradkv
