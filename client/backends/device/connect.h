#pragma once

#include "client/backends/device/ring.h"
#include "client/runtime/collectives.h"

namespace gradkv {

// Collective among those of `collectives`. Gives the ring its communicator, and sums known values
// round it: where the IOMMU or PCIe ACS breaks copies between GPUs, NCCL itself reports nothing.
// Any error fails the store.
void Connect(Ring& ring, Platform& platform, Session& session, Collectives& collectives);

}  // namespace gradkv
