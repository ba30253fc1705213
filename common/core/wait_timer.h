#pragma once

#include <algorithm>
#include <chrono>

#include "common/core/limits.h"
#include "common/core/log.h"

namespace gradkv {

// The clock of one wait: when to look up, when to warn, and when to give up.
class WaitTimer {
 public:
  using Seconds = std::chrono::duration<double>;

  // GRADKV_STALL_WARNING. It is read once, as every wait needs it. Throws if it is not a time.
  static Seconds WarningInterval();

  // GRADKV_JOIN_WAIT, or else `usual`: how long a join bears with what may be a mistake, such as a
  // server that does not answer. Throws if it is not a time.
  static Seconds JoinWait(Seconds usual);

  explicit WaitTimer(Seconds timeout)
      : timeout_(timeout), next_warning_(std::min(WarningInterval(), timeout / 2)) {}

  // True about once in each kWaitTick. The other methods see the time of the last call.
  bool Tick() {
    waited_ = std::chrono::steady_clock::now() - start_;
    if (waited_ < next_tick_) return false;
    next_tick_ = waited_ + (kWaitTick * 0.9);  // So that a sleep of one tick always earns one.
    return true;
  }

  Seconds waited() const { return waited_; }
  bool expired() const { return waited_ >= timeout_; }

  template <typename Describe>
  void WarnNowAndThen(const Describe& describe) {
    if (waited_ < next_warning_) return;
    next_warning_ = waited_ + WarningInterval();
    Log().warn("still waiting for {} after {:.1f} s; the timeout is {:g} s", describe(),
               waited_.count(), timeout_.count());
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  Seconds timeout_;
  Seconds waited_{0};
  Seconds next_tick_ = kWaitTick * 0.9;
  Seconds next_warning_;
};

}  // namespace gradkv
