// NVIDIA's driver, opened at run time so that one build serves machines with and without it.
#pragma once

#include <cuda.h>

#include <string>
#include <string_view>

#include "common/device/cuda/library.h"

namespace gradkv::cuda {

// Every call that gradkv makes to it.
struct Driver {
  Library library;

  GRADKV_SYMBOL(cuInit);
  GRADKV_SYMBOL(cuDriverGetVersion);
  GRADKV_SYMBOL(cuGetErrorName);
  GRADKV_SYMBOL(cuGetErrorString);
  GRADKV_SYMBOL(cuDeviceGetCount);
  GRADKV_SYMBOL(cuDeviceGet);
  GRADKV_SYMBOL(cuDeviceGetUuid);
  GRADKV_SYMBOL(cuDeviceGetPCIBusId);
  GRADKV_SYMBOL(cuDevicePrimaryCtxRetain);
  GRADKV_SYMBOL(cuDevicePrimaryCtxRelease);
  GRADKV_SYMBOL(cuCtxPushCurrent);
  GRADKV_SYMBOL(cuCtxPopCurrent);
  GRADKV_SYMBOL(cuMemGetInfo);
  GRADKV_SYMBOL(cuMemAlloc);
  GRADKV_SYMBOL(cuMemFree);
  GRADKV_SYMBOL(cuMemHostAlloc);
  GRADKV_SYMBOL(cuMemFreeHost);
  GRADKV_SYMBOL(cuMemHostRegister);
  GRADKV_SYMBOL(cuMemHostUnregister);
  GRADKV_SYMBOL(cuMemcpyAsync);
  GRADKV_SYMBOL(cuStreamCreate);
  GRADKV_SYMBOL(cuStreamDestroy);
  GRADKV_SYMBOL(cuStreamWaitEvent);
  GRADKV_SYMBOL(cuEventCreate);
  GRADKV_SYMBOL(cuEventDestroy);
  GRADKV_SYMBOL(cuEventRecord);
  GRADKV_SYMBOL(cuEventQuery);
  GRADKV_SYMBOL(cuEventSynchronize);
  GRADKV_SYMBOL(cuThreadExchangeStreamCaptureMode);
  GRADKV_SYMBOL(cuModuleLoadData);
  GRADKV_SYMBOL(cuModuleUnload);
  GRADKV_SYMBOL(cuModuleGetFunction);
  GRADKV_SYMBOL(cuLaunchKernel);
  GRADKV_SYMBOL(cuLaunchHostFunc);

  std::string Describe(CUresult result) const;
};

// Starts the driver on first use. Throws kUnavailable, with the reason, if it cannot.
const Driver& TheDriver();

// A GPU's primary context, which is the one that PyTorch and NCCL use too.
class Context {
 public:
  // Makes the context current on this thread, and puts back the one that was.
  class Scope {
   public:
    explicit Scope(const Context& context) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_;
  };

  explicit Context(int index);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  int index() const { return index_; }
  CUdevice device() const { return device_; }

  // Throws unless `result` is success.
  void Check(CUresult result, std::string_view action) const;

 private:
  int index_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
};

}  // namespace gradkv::cuda
