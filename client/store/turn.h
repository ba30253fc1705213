#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <utility>

#include "common/core/limits.h"
#include "gradkv/error.h"

namespace gradkv {

// Locks `mu`, and answers Ctrl-C meanwhile. Its holder is in a wait that has a deadline, so this
// needs none.
inline std::unique_lock<std::recursive_timed_mutex> AwaitOtherThread(
    std::recursive_timed_mutex& mu, const std::function<bool()>& interrupted) {
  std::unique_lock lock(mu, std::try_to_lock);
  while (!lock && !lock.try_lock_until(std::chrono::system_clock::now() + kWaitTick)) {
    if (interrupted && interrupted()) {
      throw Error(ErrorCode::kCancelled, "interrupted while waiting for another thread's call.");
    }
  }
  return lock;
}

// Lets one collective call of a store run at a time.
class Turn {
 public:
  // What the store's threads queue on.
  struct Line {
    std::recursive_timed_mutex mu;
    bool taken = false;
  };

  Turn(Line& line, const std::function<bool()>& interrupted)
      : line_(line), lock_(AwaitOtherThread(line.mu, interrupted)) {
    if (std::exchange(line.taken, true)) {
      throw Error(ErrorCode::kFailedPrecondition,
                  "a collective call began inside another, as from a signal handler. Set a flag "
                  "there, and make the call from the training loop.");
    }
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { line_.taken = false; }

 private:
  Line& line_;
  std::unique_lock<std::recursive_timed_mutex> lock_;
};

}  // namespace gradkv
