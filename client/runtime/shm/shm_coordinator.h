#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <vector>

#include "client/runtime/coordinator.h"
#include "client/runtime/shm/rendezvous.h"
#include "common/engine/completion.h"
#include "gradkv/backend.h"

namespace gradkv {

// What the workers of one host know of each other: who has left, who is blocked, and why the store
// failed. It lives in shared memory, with no lock that a dying process could hold. Thread-safe.
class ShmCoordinator final : public Coordinator {
 public:
  // Collective. If the job has other hosts, `options` has this worker's rank on its own, and
  // `job_ranks` what each of those ranks is called in the job.
  ShmCoordinator(const StoreOptions& options, std::string_view backend,
                 std::vector<int> job_ranks = {});
  ~ShmCoordinator() override { Leave(); }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int JobRank(int rank) const { return job_ranks_.empty() ? rank : job_ranks_[rank]; }
  ShmCoordinator& host() override { return *this; }
  const std::shared_ptr<SharedHeap>& heap() const { return members_.heap; }

  // Each worker has a futex, which counts its wakeups. Whoever changes what a worker may be waiting
  // for notifies it afterwards. So to wait: read the count, look, and sleep on what was read.
  std::uint32_t wakeups() const;
  void Sleep(std::uint32_t seen, std::chrono::nanoseconds at_most) const;
  void Notify(int rank) const;
  void NotifyAll() const;

  // A worker names a key when it lets a round of it move on, and then notifies. TakeNotifiedKeys
  // returns everyone's since the last call, or nothing if some were missed. One thread at a time.
  void NotifyKey(KeyId key);
  std::optional<std::vector<KeyId>> TakeNotifiedKeys();

  // The others that have not reached `round`, by their ranks in the job.
  template <typename RoundOf>
  std::vector<int> PeersBehind(std::uint64_t round, const RoundOf& round_of) const {
    std::vector<int> ranks = RanksBehind(round, size_, round_of);
    std::erase(ranks, rank_);
    for (int& rank : ranks) rank = JobRank(rank);
    return ranks;
  }

  void Fail(const Error& cause) override;
  bool failed() const;
  Error failure() const;

  void Publish(std::uint64_t number, std::string_view call, std::string_view message) override;
  bool AllPublished(std::uint64_t number) const override;
  Stall ExplainUnpublished(std::uint64_t number) const override;
  std::string_view Read(int rank, std::uint64_t number) const override;

  // Small enough to stay in cache between its writer and its readers.
  std::size_t best_message_bytes() const override { return std::size_t{256} << 10; }

  void ReportBlocked(std::uint32_t seen, std::string_view waits_for) override;

  // Keeps the pool's usage where the others and `gradkv mem` can read it, as this worker's next
  // place. `gpu_uuid` is empty for the host's memory.
  void ShareUsage(Pool& pool, std::string_view gpu_uuid);
  std::vector<MemoryUsage> UsageOf(int rank) const;

  void Leave() override;
  std::vector<int> Departed() const override;

 private:
  struct Control;
  struct Slot;

  void Watch();
  void TurnAwayLatecomers();

  const int rank_;
  const int size_;
  const std::vector<int> job_ranks_;
  HostGroup members_;
  Control* const control_;
  Slot* const slots_;
  std::mutex fail_mu_;
  FileDescriptor stop_;
  std::vector<std::uint64_t> notified_read_;  // By rank.
  std::jthread watcher_;
};

}  // namespace gradkv
