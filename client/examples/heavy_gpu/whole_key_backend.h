// The placement of MXNet's `device` store, as a backend of this program's own.
//
// Each key goes whole to one GPU. With n GPUs, that owner holds a merge buffer, n - 1 buffers that
// receive the others' gradients, the weights and the optimizer's state. So every GPU that joins
// costs the owner of a large key one more copy of it.
#pragma once

#include <memory>

#include "gradkv/backend.h"

namespace heavy_gpu {

// For one worker that drives emulated GPUs, and float32 keys.
std::shared_ptr<gradkv::Backend> MakeWholeKeyBackend(const gradkv::StoreOptions& options);

}  // namespace heavy_gpu
