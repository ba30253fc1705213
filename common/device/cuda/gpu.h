#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "common/device/cuda/driver.h"
#include "common/device/device.h"

namespace gradkv::cuda {

class CudaGpu final : public Gpu, public std::enable_shared_from_this<CudaGpu> {
 public:
  explicit CudaGpu(int index) : context_(index) {}
  ~CudaGpu() override;

  std::string name() const override { return DeviceName(device()); }
  std::string uuid() const override;
  Device device() const override { return {Device::Kind::kCuda, context_.index()}; }
  std::size_t TotalBytes() override;
  std::size_t FreeBytes() override;
  void* Allocate(std::size_t bytes) override;
  void Free(void* data, std::size_t bytes) noexcept override;
  void LoadKernels() override;
  std::unique_ptr<Stream> NewStream() override;
  std::unique_ptr<Stream> CallerStream(void* handle) override;
  std::shared_ptr<void> Pin(void* data, std::size_t bytes) override;
  std::shared_ptr<MemorySource> HostMemory() override;
  std::string NearbyCores() const override;

  const Context& context() const { return context_; }

 private:
  friend class CudaStream;

  Context context_;
  std::mutex load_mu_;
  CUmodule module_ = nullptr;
  CUfunction update_ = nullptr;
  CUfunction narrow_update_ = nullptr;
  CUfunction move_ = nullptr;
  CUfunction short_move_ = nullptr;
};

class CudaStream final : public Stream {
 public:
  CudaStream(std::shared_ptr<CudaGpu> gpu, CUstream handle, bool owned);
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override;

  void Copy(void* to, const void* from, std::size_t bytes) override;
  void Launch(const UpdateLaunch& launch) override;
  void Launch(const MoveLaunch& launch) override;
  void Call(std::function<void()> work) override;
  std::shared_ptr<Event> Record() override;
  void Wait(const Event& event) override;

  CUstream handle() const { return handle_; }

 private:
  void Launch(CUfunction kernel, unsigned blocks, const void* table);

  const std::shared_ptr<CudaGpu> gpu_;
  const Context& context_;
  CUstream handle_;
  const bool owned_;
};

}  // namespace gradkv::cuda
