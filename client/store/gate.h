#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

namespace gradkv {

// Keeps other threads' calls out of a save or a load, which must see one cut. Thread-safe.
class Gate {
 public:
  // A read of rows waits for this worker's pushes, so it may end only once those have.
  enum class Kind : std::uint8_t { kSubmit, kRead };

  explicit Gate(std::function<bool()> interrupted) : interrupted_(std::move(interrupted)) {}

  // A call on its way through. It waits while the gate is shut, which has a deadline of its own.
  class Passage {
   public:
    explicit Passage(Gate& gate, Kind kind = Kind::kSubmit);
    Passage(const Passage&) = delete;
    Passage& operator=(const Passage&) = delete;
    ~Passage();

   private:
    Gate& gate_;
    int& count_;
    const Gate* const outer_;
  };

  // Lets no new passage begin. One at a time.
  class Shut {
   public:
    explicit Shut(Gate& gate);
    Shut(const Shut&) = delete;
    Shut& operator=(const Shut&) = delete;
    ~Shut();

   private:
    Gate& gate_;
  };

  // While it is shut: whether the passages of that kind end within one tick.
  bool Empties(Kind kind);

 private:
  const std::function<bool()> interrupted_;
  std::mutex mu_;
  std::condition_variable changed_;
  std::array<int, 2> passages_ = {};  // By kind.
  std::optional<std::thread::id> shut_by_;
};

}  // namespace gradkv
