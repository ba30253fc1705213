#pragma once

#include <functional>
#include <thread>

#include "client/backends/device/ring.h"
#include "client/runtime/shm/shm_coordinator.h"

namespace gradkv {

// A collective whose peer is lost spins for ever, and any thread may be stuck behind it in CUDA.
// So this one, which never waits for a GPU, does nothing but abort it once the store has failed.
// Until then it calls `tick` now and then.
std::jthread StartWatchdog(const ShmCoordinator& group, const Ring& ring,
                           std::function<void()> tick = {});

}  // namespace gradkv
