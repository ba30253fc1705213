// Stands in for this folder in a build without nvcc.
#include "common/core/error.h"
#include "common/device/device.h"

namespace gradkv {

std::shared_ptr<Platform> OpenCuda() {
  throw Error(ErrorCode::kUnavailable,
              "this gradkv was built without CUDA. Put nvcc 12.1 or newer on the PATH and build "
              "again, or use the \"local\" backend with host tensors.");
}

bool CudaMayExist() { return false; }

}  // namespace gradkv
