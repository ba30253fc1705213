#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <vector>

namespace gradkv::emulated {

// Runs the streams of a set of emulated devices, as unhelpfully as CUDA is allowed to. Nothing
// runs until somebody asks whether work is done, and then the newest work that may run goes
// first. So a missing wait gives a wrong answer every time, not once in a while. Thread-safe.
class Timeline {
 public:
  // `attempt` returns false while the work cannot finish, and is then tried again later.
  struct Work {
    std::function<bool()> attempt;
    std::uint64_t number = 0;
    std::size_t queues = 0;
    std::size_t arrived = 0;  // Queues at whose front it stands. It runs once all have it there.
    std::atomic<bool> done = false;
  };

  // A stream. One that is dropped still runs what it holds.
  using Queue = std::deque<std::shared_ptr<Work>>;

  std::shared_ptr<Work> Add(std::span<const std::shared_ptr<Queue>> queues,
                            std::function<bool()> attempt);

  // Runs all that can run now, or only what is no newer than `last`, until that is done.
  void Run(const Work* last = nullptr);

 private:
  void Arrive(Work& work);

  std::mutex mu_;
  std::map<std::uint64_t, std::vector<std::shared_ptr<Queue>>> pending_;  // Each work's queues.
  std::set<std::uint64_t, std::greater<>> runnable_;
  std::uint64_t added_ = 0;
};

}  // namespace gradkv::emulated
