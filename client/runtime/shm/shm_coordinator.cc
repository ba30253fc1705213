#include "client/runtime/shm/shm_coordinator.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <climits>
#include <cstring>
#include <utility>

#include "client/runtime/shm/liveness_mutex.h"
#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/fixed_text.h"
#include "common/core/limits.h"
#include "common/core/log.h"
#include "common/core/thread.h"
#include "common/engine/waits.h"
#include "common/memory/usage_file.h"

namespace gradkv {
namespace {

constexpr std::chrono::milliseconds kLivenessTick{250};

Error Died(int rank) {
  return MakeError(ErrorCode::kUnavailable,
                   "rank {} died: its process ended without closing the store. See its log, or "
                   "the kernel's for an out-of-memory kill, then restart the job.",
                   rank);
}

}  // namespace

// All zeros is the first state of both.
struct alignas(64) ShmCoordinator::Control {
  std::atomic<int> failed_by;  // One more than the rank whose slot holds the cause.
  std::atomic<int> departures;
};

// Only its worker writes to a slot, apart from the futex and the mutex.
struct alignas(64) ShmCoordinator::Slot {
  struct Mailbox {
    Ref data;
    std::size_t size;
    std::size_t capacity;
  };

  struct Place {
    FixedText<16> name;
    std::array<std::atomic<std::size_t>, kUsageFields.size()> bytes;
  };

  std::atomic<std::uint32_t> futex;
  std::atomic<std::uint32_t> sleepers;
  std::atomic<bool> left;

  alignas(64) LivenessMutex liveness;  // Its watcher holds it.

  alignas(64) std::atomic<std::uint64_t> published;
  std::array<Mailbox, 2> mailboxes;  // Used in turn, so a slow reader still finds the last.

  alignas(64) std::atomic<std::uint64_t> num_notified;
  std::array<std::atomic<std::uint32_t>, 1024> notified_keys;  // A ring.

  std::atomic<std::uint64_t> blocked_at;  // One more than its wakeups when it was last blocked.
  FixedText<512> waits_for;

  std::atomic<std::size_t> num_places;
  std::array<Place, kMaxDevices> places;

  ErrorCode failure_code;
  FixedText<4096> failure;
};

ShmCoordinator::ShmCoordinator(const StoreOptions& options, std::string_view backend,
                               std::vector<int> job_ranks)
    : rank_(options.rank.value_or(0)),
      size_(options.world_size.value_or(1)),
      job_ranks_(std::move(job_ranks)),
      members_(Rendezvous(options, backend, sizeof(Control) + (size_ * sizeof(Slot)))),
      control_(reinterpret_cast<Control*>(
          heap()->Resolve(members_.control, sizeof(Control) + (size_ * sizeof(Slot))))),
      slots_(reinterpret_cast<Slot*>(control_ + 1)),
      notified_read_(static_cast<std::size_t>(size_)) {
  if (size_ == 1) return;
  try {
    stop_ = FileDescriptor::Open([] { return eventfd(0, EFD_CLOEXEC); });
    if (!stop_) throw SystemError("open an eventfd");
    watcher_ = StartThread([this] { Watch(); });
  } catch (const Error& error) {
    Fail(MakeError(error.code(), "rank {} {}", JobRank(rank_),
                   error.what()));  // Or it would seem to die.
    throw;
  }
}

std::uint32_t ShmCoordinator::wakeups() const { return slots_[rank_].futex; }

void ShmCoordinator::Sleep(std::uint32_t seen, std::chrono::nanoseconds at_most) const {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(at_most);
  const timespec timeout = {.tv_sec = seconds.count(), .tv_nsec = (at_most - seconds).count()};
  Slot& slot = slots_[rank_];
  ++slot.sleepers;
  syscall(SYS_futex, &slot.futex, FUTEX_WAIT, seen, &timeout, nullptr, 0);
  --slot.sleepers;
}

void ShmCoordinator::Notify(int rank) const {
  Slot& slot = slots_[rank];
  ++slot.futex;
  if (slot.sleepers > 0) syscall(SYS_futex, &slot.futex, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void ShmCoordinator::NotifyAll() const {
  for (int rank = 0; rank < size_; ++rank) Notify(rank);
}

void ShmCoordinator::NotifyKey(KeyId key) {
  Slot& slot = slots_[rank_];
  const std::uint64_t given = slot.num_notified.load(std::memory_order_relaxed);
  slot.notified_keys[given % slot.notified_keys.size()].store(static_cast<std::uint32_t>(key),
                                                              std::memory_order_release);
  slot.num_notified.store(given + 1, std::memory_order_release);
}

std::optional<std::vector<KeyId>> ShmCoordinator::TakeNotifiedKeys() {
  std::vector<KeyId> keys;
  bool missed = false;
  for (int rank = 0; rank < size_; ++rank) {
    const Slot& slot = slots_[rank];
    const std::uint64_t first = std::exchange(notified_read_[rank], slot.num_notified);
    const std::uint64_t end = std::min(notified_read_[rank], first + slot.notified_keys.size());
    for (std::uint64_t i = first; i < end; ++i)
      keys.push_back(slot.notified_keys[i % slot.notified_keys.size()]);
    missed |= slot.num_notified - first >=
              slot.notified_keys.size();  // It may have gone round meanwhile.
  }
  if (missed) return std::nullopt;
  return keys;
}

void ShmCoordinator::Fail(const Error& cause) {
  const std::scoped_lock lock(fail_mu_);
  if (failed()) return;
  slots_[rank_].failure_code = cause.code();
  slots_[rank_].failure = {cause.what()};
  int nobody = 0;
  control_->failed_by.compare_exchange_strong(nobody, rank_ + 1);
  NotifyAll();
}

bool ShmCoordinator::failed() const { return control_->failed_by != 0; }

Error ShmCoordinator::failure() const {
  const Slot& slot = slots_[control_->failed_by - 1];
  return {slot.failure_code, std::string(slot.failure.view())};
}

void ShmCoordinator::Publish(std::uint64_t number, std::string_view /*call*/,
                             std::string_view message) {
  Slot::Mailbox& box = slots_[rank_].mailboxes[number % 2];
  if (box.capacity < message.size()) {
    const std::size_t capacity = std::bit_ceil(message.size());
    void* const data = heap()->Allocate(capacity);
    if (data == nullptr) {
      throw MakeError(ErrorCode::kResourceExhausted,
                      "rank {} found no {} of host memory for a message. Free some memory.", rank_,
                      FormatBytes(capacity));
    }
    if (box.capacity > 0) heap()->Free(heap()->Resolve(box.data, box.capacity), box.capacity);
    box = {.data = heap()->Locate(data, capacity), .size = 0, .capacity = capacity};
  }
  box.size = message.size();
  if (box.size > 0) std::memcpy(heap()->Resolve(box.data, box.size), message.data(), box.size);
  slots_[rank_].published = number;
  NotifyAll();
}

bool ShmCoordinator::AllPublished(std::uint64_t number) const {
  return std::all_of(slots_, slots_ + size_,
                     [number](const Slot& slot) { return slot.published >= number; });
}

Stall ShmCoordinator::ExplainUnpublished(std::uint64_t number) const {
  return {{}, PeersBehind(number, [this](int rank) { return slots_[rank].published.load(); })};
}

std::string_view ShmCoordinator::Read(int rank, std::uint64_t number) const {
  const Slot::Mailbox& box = slots_[rank].mailboxes[number % 2];
  if (box.size == 0) return {};
  return {reinterpret_cast<const char*>(heap()->Resolve(box.data, box.size)), box.size};
}

void ShmCoordinator::ReportBlocked(std::uint32_t seen, std::string_view waits_for) try {
  if (Slot& slot = slots_[rank_]; slot.blocked_at != std::uint64_t{seen} + 1) {
    slot.waits_for = {waits_for};
    slot.blocked_at = std::uint64_t{seen} + 1;
  }

  DeadlockDetector detector;
  for (int ranks = size_; detector.sweep() < 2; ranks = size_) {
    for (int rank = 0; rank < size_; ++rank) {
      const Slot& slot = slots_[rank];
      if (const std::uint64_t at = slot.blocked_at; slot.left) {
        --ranks;
        detector.Forget(rank);
      } else if (at == std::uint64_t{slot.futex} + 1) {
        detector.Report(rank, at, slot.waits_for.view());
      }
    }
    if (!detector.EndSweep(ranks)) return;
  }
} catch (const Error& deadlock) {
  Fail(deadlock);
}

void ShmCoordinator::ShareUsage(Pool& pool, std::string_view gpu_uuid) {
  Slot& slot = slots_[rank_];
  Slot::Place& place = slot.places.at(slot.num_places);
  place.name = {pool.Usage().place};
  // The pool may outlive the group, so it holds on to the memory that it writes to.
  pool.OnChange(
      [&place, memory = heap(), file = UsageFile::Create(gpu_uuid)](const MemoryUsage& usage) {
        for (std::size_t i = 0; i < kUsageFields.size(); ++i) {
          place.bytes[i].store(usage.*kUsageFields[i], std::memory_order_relaxed);
        }
        if (file) file->Write(usage);
      });
  ++slot.num_places;
}

std::vector<MemoryUsage> ShmCoordinator::UsageOf(int rank) const {
  const Slot& slot = slots_[rank];
  std::vector<MemoryUsage> places;
  for (const Slot::Place& place : std::span(slot.places).first(slot.num_places)) {
    MemoryUsage& usage = places.emplace_back(MemoryUsage{.place = std::string(place.name.view())});
    for (std::size_t i = 0; i < kUsageFields.size(); ++i) usage.*kUsageFields[i] = place.bytes[i];
  }
  return places;
}

void ShmCoordinator::Leave() {
  if (slots_[rank_].left.exchange(true)) return;
  ++control_->departures;
  NotifyAll();
  if (!watcher_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  watcher_.join();
  stop_.Close();
  members_.links.clear();
  members_.listener = {};
}

std::vector<int> ShmCoordinator::Departed() const {
  std::vector<int> ranks;
  for (int rank = 0; control_->departures > 0 && rank < size_; ++rank) {
    if (slots_[rank].left) ranks.push_back(JobRank(rank));
  }
  return ranks;
}

// Sockets show a death at once, but only between rank 0 and the others. Rank 0 may be frozen or
// gone, so the others also try each other's mutexes now and then.
void ShmCoordinator::Watch() {
  const bool checks_liveness = rank_ > 0 && size_ > 2;
  const int nap = checks_liveness ? static_cast<int>(kLivenessTick.count()) : -1;
  if (checks_liveness) slots_[rank_].liveness.Hold();
  std::vector<pollfd> fds;
  for (const Link& link : members_.links) fds.push_back({link.fd(), POLLIN, 0});
  const std::size_t peers = fds.size();
  fds.push_back({members_.listener.fd(), POLLIN, 0});
  fds.push_back({stop_.get(), POLLIN, 0});
  while (fds.back().revents == 0) {
    if (poll(fds.data(), fds.size(), nap) < 0) continue;
    for (int peer = 1; checks_liveness && peer < size_; ++peer) {
      Slot& slot = slots_[peer];
      if (peer != rank_ && slot.liveness.HolderDied() && !slot.left) Fail(Died(JobRank(peer)));
    }
    for (std::size_t peer = 0; peer < peers; ++peer) {
      if (fds[peer].revents == 0) continue;
      fds[peer].fd = -1;
      if (!slots_[peer].left) Fail(Died(JobRank(static_cast<int>(peer))));
    }
    try {
      if (fds[peers].revents != 0) TurnAwayLatecomers();
    } catch (const Error& error) {
      Log().warn("{}", error.what());
      fds[peers].fd = -1;
    }
  }
  slots_[rank_].liveness.LetGo();
}

void ShmCoordinator::TurnAwayLatecomers() {
  while (const Link link = members_.listener.Accept()) link.Send({.kind = Message::Kind::kBusy});
}

}  // namespace gradkv
