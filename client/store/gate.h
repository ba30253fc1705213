#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

namespace gradkv {

// Keeps other threads' calls out of a save or a load, which must see one cut. Thread-safe.
// Its waits need no deadline, because what they wait for has one.
class Gate {
 public:
  explicit Gate(std::function<bool()> interrupted) : interrupted_(std::move(interrupted)) {}

  // Waits while the gate is shut, and keeps it open for as long as it lives.
  class Passage {
   public:
    explicit Passage(Gate& gate);
    Passage(const Passage&) = delete;
    Passage& operator=(const Passage&) = delete;
    ~Passage();

   private:
    Gate& gate_;
    const Gate* const outer_;
  };

  // Shuts it, once all passages have ended. One at a time.
  class Shut {
   public:
    explicit Shut(Gate& gate);
    Shut(const Shut&) = delete;
    Shut& operator=(const Shut&) = delete;
    ~Shut() { gate_.Reopen(); }

   private:
    Gate& gate_;
  };

  // For a call that changes nothing, and may then wait for other workers.
  void AwaitOpen() { const Passage passage(*this); }

 private:
  void Await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done);
  void Reopen();

  const std::function<bool()> interrupted_;
  std::mutex mu_;
  std::condition_variable changed_;
  int passages_ = 0;
  std::optional<std::thread::id> shut_by_;
};

}  // namespace gradkv
