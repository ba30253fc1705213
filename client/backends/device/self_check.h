#pragma once

#include <functional>

#include "client/backends/device/ring.h"

namespace gradkv {

// Returns once its argument holds, or throws the store's failure.
using Await = std::function<void(const std::function<bool()>& reached)>;

// Collective. Sums known values round the ring, and throws if this worker's GPUs get another
// result. Where the IOMMU or PCIe ACS breaks copies between GPUs, NCCL itself reports nothing.
void CheckRing(Ring& ring, const Await& await);

}  // namespace gradkv
