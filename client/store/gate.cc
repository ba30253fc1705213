#include "client/store/gate.h"

#include <utility>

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

void Gate::Await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done) {
  while (!changed_.wait_for(lock, kWaitTick, done)) {
    lock.unlock();
    if (interrupted_ && interrupted_()) {
      throw Error(ErrorCode::kCancelled, "interrupted while waiting for another thread's call.");
    }
    lock.lock();
  }
}

Gate::Passage::Passage(Gate& gate) : gate_(gate), outer_(passing) {
  std::unique_lock lock(gate.mu_);
  if (gate.shut_by_ == std::this_thread::get_id()) throw Nested();
  if (gate.shut_by_ && passing != &gate) gate.Await(lock, [&gate] { return !gate.shut_by_; });
  ++gate.passages_;
  passing = &gate;
}

Gate::Passage::~Passage() {
  passing = outer_;
  const std::scoped_lock lock(gate_.mu_);
  if (--gate_.passages_ == 0 && gate_.shut_by_) gate_.changed_.notify_all();
}

Gate::Shut::Shut(Gate& gate) : gate_(gate) {
  if (passing == &gate) throw Nested();
  try {
    std::unique_lock lock(gate.mu_);
    gate.shut_by_ = std::this_thread::get_id();
    gate.Await(lock, [&gate] { return gate.passages_ == 0; });
  } catch (const Error&) {
    gate.Reopen();
    throw;
  }
}

void Gate::Reopen() {
  const std::scoped_lock lock(mu_);
  shut_by_.reset();
  changed_.notify_all();
}

}  // namespace gradkv
