#include "client/store/gate.h"

#include "common/core/limits.h"
#include "gradkv/error.h"

namespace gradkv {
namespace {

// The gate that this thread is passing. A signal handler may run inside that call.
thread_local const Gate* passing = nullptr;

Error Nested() {
  return {ErrorCode::kFailedPrecondition,
          "a save or load and another call began one inside the other, as from a signal handler. "
          "Set a flag there, and make the call from the training loop."};
}

}  // namespace

Gate::Passage::Passage(Gate& gate, Kind kind)
    : gate_(gate), count_(gate.passages_[static_cast<int>(kind)]), outer_(passing) {
  std::unique_lock lock(gate.mu_);
  if (gate.shut_by_ == std::this_thread::get_id()) throw Nested();
  while (gate.shut_by_ && passing != &gate) {
    if (gate.changed_.wait_for(lock, kWaitTick, [&gate] { return !gate.shut_by_; })) break;
    lock.unlock();
    if (gate.interrupted_ && gate.interrupted_()) {
      throw Error(ErrorCode::kCancelled, "interrupted while waiting for another thread's call.");
    }
    lock.lock();
  }
  ++count_;
  passing = &gate;
}

Gate::Passage::~Passage() {
  passing = outer_;
  const std::scoped_lock lock(gate_.mu_);
  if (--count_ == 0 && gate_.shut_by_) gate_.changed_.notify_all();
}

Gate::Shut::Shut(Gate& gate) : gate_(gate) {
  if (passing == &gate) throw Nested();
  const std::scoped_lock lock(gate.mu_);
  gate.shut_by_ = std::this_thread::get_id();
}

Gate::Shut::~Shut() {
  const std::scoped_lock lock(gate_.mu_);
  gate_.shut_by_.reset();
  gate_.changed_.notify_all();
}

bool Gate::Empties(Kind kind) {
  std::unique_lock lock(mu_);
  return changed_.wait_for(lock, kWaitTick, [&] { return passages_[static_cast<int>(kind)] == 0; });
}

}  // namespace gradkv
