// Stands in for nccl.cc in a build without NCCL.
#include "common/core/error.h"
#include "common/device/cuda/collectives.h"

namespace gradkv::cuda {
namespace {

Error NotBuilt() {
  return {ErrorCode::kUnavailable,
          "several GPUs need NCCL, and this gradkv was built without it. Build it again with "
          "GRADKV_WITH_NCCL=ON."};
}

}  // namespace

void LoadNccl() { throw NotBuilt(); }

std::string NewNcclId() { throw NotBuilt(); }

std::unique_ptr<Communicator> ConnectNccl(std::string_view /*id*/,
                                          std::span<const std::shared_ptr<Gpu>> /*gpus*/,
                                          int /*first*/, int /*size*/) {
  throw NotBuilt();
}

}  // namespace gradkv::cuda
