#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "client/backends/host/rendezvous.h"
#include "gradkv/backend.h"

namespace gradkv {

// What the workers of one host know of each other: who has left, who is stuck, and why the store
// failed. It lives in shared memory, with no lock that a dying process could hold. Thread-safe.
class Group {
 public:
  // Collective.
  Group(const StoreOptions& options, std::string_view backend);
  ~Group() { Leave(); }

  int rank() const { return rank_; }
  int size() const { return size_; }
  const std::shared_ptr<SharedHeap>& heap() const { return meeting_.heap; }

  // Each worker has a bell, which counts rings. Whoever changes what a worker may be waiting for
  // rings it afterwards. So to wait: read the bell, look, and sleep on what was read.
  std::uint32_t bell() const;
  void Sleep(std::uint32_t bell, std::chrono::nanoseconds at_most) const;
  void Ring(int rank) const;
  void RingAll() const;

  // A worker gives news of a key when it lets a round move on, and then rings. TakeNews returns
  // everyone's since the last call, or nothing if some were missed. One thread at a time.
  void GiveNews(KeyId key);
  std::optional<std::vector<KeyId>> TakeNews();

  // Fails the store on every rank. The first cause is kept.
  void Fail(const Error& cause);
  bool failed() const;
  Error failure() const;

  // Numbered messages for everyone. A worker may publish n + 1 once all have published n.
  void Publish(std::uint64_t number, std::string_view message);
  bool HasPublished(int rank, std::uint64_t number) const;
  std::string_view Read(int rank, std::uint64_t number) const;

  // Says that this worker can do nothing more until its bell moves on from `bell`. If all are
  // then stuck, returns who waits for what.
  std::optional<std::string> DeclareStuck(std::uint32_t bell, std::string_view waits_for);

  // Keeps the pool's usage where the others can read it, as this worker's next place.
  void ShareUsage(Pool& pool);
  std::vector<MemoryUsage> UsageOf(int rank) const;

  // Says goodbye, so that the others do not take this worker's exit for a death.
  void Leave();
  std::vector<int> Departed() const;  // In order.

 private:
  struct Control;
  struct Seat;

  void Watch();
  void TurnAwayLatecomers();

  const int rank_;
  const int size_;
  Meeting meeting_;
  Control* const control_;
  Seat* const seats_;
  std::mutex fail_mu_;
  Descriptor stop_;
  std::vector<std::uint64_t> news_read_;  // By rank.
  std::jthread watcher_;
};

}  // namespace gradkv
