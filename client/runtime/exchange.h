#pragma once

#include <cstdint>

#include "client/runtime/coordinator.h"
#include "gradkv/backend.h"

namespace gradkv {

// The part of a backend that moves open operations along. One thread at a time calls it, apart
// from the methods about leaving.
class Exchange {
 public:
  enum class Outcome : std::uint8_t {
    kWorked,
    kBusy,     // Something is under way that sends no notification when it ends.
    kRunning,  // The same, but only a thread that waits needs to know of that end at once.
    kIdle,     // Nothing can happen until a notification.
  };

  virtual ~Exchange() = default;

  // Does a few milliseconds of whatever can be done, and never waits for another worker. An
  // exception fails the store.
  virtual Outcome Progress() = 0;

  virtual Stall Explain(KeyId key, std::uint64_t round) = 0;

  // The store has failed: stops whatever may still touch a caller's tensors. May be repeated.
  virtual void Halt() noexcept = 0;

  // True if other workers need this one even while it has no call open. It is then always driven,
  // and must be let go before it leaves.
  virtual bool ServesPeers() const { return false; }
  virtual void BeginLeaving() {}
  virtual bool MayLeave() const { return true; }
  virtual Stall ExplainLeaving() const { return {}; }
};

}  // namespace gradkv
