#include "client/backends/device/watchdog.h"

#include <condition_variable>
#include <mutex>
#include <utility>

#include "common/core/limits.h"
#include "common/core/thread.h"

namespace gradkv {

std::jthread StartWatchdog(const ShmCoordinator& group, const Ring& ring,
                           std::function<void()> tick) {
  return StartThread([&group, &ring, tick = std::move(tick)](const std::stop_token& stop) {
    std::mutex mu;
    std::condition_variable_any stopped;
    std::unique_lock lock(mu);
    while (!group.failed()) {
      if (stopped.wait_for(lock, stop, kWaitTick, [&] { return stop.stop_requested(); })) return;
      if (tick) tick();
    }
    ring.Abort();
  });
}

}  // namespace gradkv
