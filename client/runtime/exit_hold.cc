#include "client/runtime/exit_hold.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "common/core/wait_timer.h"

namespace gradkv {
namespace {

constexpr std::chrono::milliseconds kLookEvery{5};

struct Services {
  std::atomic<pid_t> process = 0;  // A forked child serves nobody.
  std::mutex mu;
  std::vector<std::weak_ptr<const void>> open;

  // Needs mu.
  void Prune() {
    std::erase_if(open, [](const auto& service) { return service.expired(); });
  }
};

Services& TheServices() {
  static auto* const services = new Services;  // Needed after statics are destroyed.
  return *services;
}

}  // namespace

void HoldExitFor(std::weak_ptr<const void> service) {
  Services& services = TheServices();
  const std::scoped_lock lock(services.mu);
  if (services.process.exchange(getpid()) == 0) {
    on_exit([](int status, void* /*unused*/) { AwaitServices(status != 0); }, nullptr);
  }
  services.Prune();
  services.open.push_back(std::move(service));
}

void AwaitServices(bool haste, const std::function<bool()>& interrupted) {
  Services& services = TheServices();
  if (services.process != getpid()) return;
  WaitTimer timer(kHastyClose);
  for (bool told = false;; std::this_thread::sleep_for(kLookEvery)) {
    const bool gives_up =
        timer.Tick() && ((haste && timer.expired()) || (interrupted && interrupted()));
    const std::scoped_lock lock(services.mu);
    services.Prune();
    if (gives_up) services.open.clear();
    if (services.open.empty()) return;
    if (timer.waited() >= WaitTimer::WarningInterval() && !std::exchange(told, true)) {
      Log().info("this worker holds shards, and will exit once the others have closed the store");
    }
  }
}

}  // namespace gradkv
