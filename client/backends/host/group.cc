#include "client/backends/host/group.h"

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
#include <map>
#include <utility>

#include "client/backends/host/lifeline.h"
#include "client/backends/host/usage_file.h"
#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/fixed_text.h"
#include "common/core/limits.h"
#include "common/core/log.h"
#include "common/core/thread.h"
#include "common/engine/waits.h"

namespace gradkv {
namespace {

constexpr std::chrono::milliseconds kLifelineTick{250};

Error Died(int rank) {
  return MakeError(ErrorCode::kUnavailable,
                   "rank {} died: its process ended without closing the store. See its log, or "
                   "the kernel's for an out-of-memory kill, then restart the job.",
                   rank);
}

}  // namespace

// All zeros is the first state of both.
struct alignas(64) Group::Control {
  std::atomic<int> failed_by;  // One more than the rank whose seat holds the cause.
  std::atomic<int> departures;
};

// Only its worker writes to a seat, apart from ringing the bell and trying the lifeline.
struct alignas(64) Group::Seat {
  struct Mailbox {
    Ref data;
    std::size_t size;
    std::size_t capacity;
  };

  struct Place {
    FixedText<16> name;
    std::array<std::atomic<std::size_t>, kUsageFields.size()> bytes;
  };

  std::atomic<std::uint32_t> bell;
  std::atomic<std::uint32_t> sleepers;
  std::atomic<bool> left;

  alignas(64) Lifeline lifeline;  // Its watcher holds it.

  alignas(64) std::atomic<std::uint64_t> published;
  std::array<Mailbox, 2> mailboxes;  // Used in turn, so a slow reader still finds the last.

  alignas(64) std::atomic<std::uint64_t> news_given;
  std::array<std::atomic<std::uint32_t>, 1024> news;  // A ring.

  std::atomic<std::uint64_t> stuck_at;  // One more than the bell at which it was last stuck.
  FixedText<512> waits_for;

  std::atomic<std::size_t> num_places;
  std::array<Place, kMaxDevices> places;

  ErrorCode failure_code;
  FixedText<4096> failure;
};

Group::Group(const StoreOptions& options, std::string_view backend, std::vector<int> job_ranks)
    : rank_(options.rank.value_or(0)),
      size_(options.world_size.value_or(1)),
      job_ranks_(std::move(job_ranks)),
      meeting_(Rendezvous(options, backend, sizeof(Control) + (size_ * sizeof(Seat)))),
      control_(reinterpret_cast<Control*>(
          heap()->Resolve(meeting_.control, sizeof(Control) + (size_ * sizeof(Seat))))),
      seats_(reinterpret_cast<Seat*>(control_ + 1)),
      news_read_(static_cast<std::size_t>(size_)) {
  if (size_ == 1) return;
  try {
    stop_ = Descriptor::Open([] { return eventfd(0, EFD_CLOEXEC); });
    if (!stop_) throw SystemError("open an eventfd");
    watcher_ = StartThread([this] { Watch(); });
  } catch (const Error& error) {
    Fail(MakeError(error.code(), "rank {} {}", JobRank(rank_),
                   error.what()));  // Or it would seem to die.
    throw;
  }
}

std::uint32_t Group::bell() const { return seats_[rank_].bell; }

void Group::Sleep(std::uint32_t bell, std::chrono::nanoseconds at_most) const {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(at_most);
  const timespec timeout = {.tv_sec = seconds.count(), .tv_nsec = (at_most - seconds).count()};
  Seat& seat = seats_[rank_];
  ++seat.sleepers;
  syscall(SYS_futex, &seat.bell, FUTEX_WAIT, bell, &timeout, nullptr, 0);
  --seat.sleepers;
}

void Group::Ring(int rank) const {
  Seat& seat = seats_[rank];
  ++seat.bell;
  if (seat.sleepers > 0) syscall(SYS_futex, &seat.bell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Group::RingAll() const {
  for (int rank = 0; rank < size_; ++rank) Ring(rank);
}

void Group::GiveNews(KeyId key) {
  Seat& seat = seats_[rank_];
  const std::uint64_t given = seat.news_given.load(std::memory_order_relaxed);
  seat.news[given % seat.news.size()].store(static_cast<std::uint32_t>(key),
                                            std::memory_order_release);
  seat.news_given.store(given + 1, std::memory_order_release);
}

std::optional<std::vector<KeyId>> Group::TakeNews() {
  std::vector<KeyId> keys;
  bool missed = false;
  for (int rank = 0; rank < size_; ++rank) {
    const Seat& seat = seats_[rank];
    const std::uint64_t first = std::exchange(news_read_[rank], seat.news_given);
    const std::uint64_t end = std::min(news_read_[rank], first + seat.news.size());
    for (std::uint64_t i = first; i < end; ++i) keys.push_back(seat.news[i % seat.news.size()]);
    missed |= seat.news_given - first >= seat.news.size();  // It may have gone round meanwhile.
  }
  if (missed) return std::nullopt;
  return keys;
}

void Group::Fail(const Error& cause) {
  const std::scoped_lock lock(fail_mu_);
  if (failed()) return;
  seats_[rank_].failure_code = cause.code();
  seats_[rank_].failure = {cause.what()};
  int nobody = 0;
  control_->failed_by.compare_exchange_strong(nobody, rank_ + 1);
  RingAll();
}

bool Group::failed() const { return control_->failed_by != 0; }

Error Group::failure() const {
  const Seat& seat = seats_[control_->failed_by - 1];
  return {seat.failure_code, std::string(seat.failure.view())};
}

void Group::Publish(std::uint64_t number, std::string_view /*call*/, std::string_view message) {
  Seat::Mailbox& box = seats_[rank_].mailboxes[number % 2];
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
  seats_[rank_].published = number;
  RingAll();
}

bool Group::AllPublished(std::uint64_t number) const {
  return std::all_of(seats_, seats_ + size_,
                     [number](const Seat& seat) { return seat.published >= number; });
}

Stall Group::ExplainUnpublished(std::uint64_t number) const {
  Stall stall;
  for (int rank = 0; rank < size_; ++rank) {
    if (seats_[rank].published < number) stall.missing.push_back(rank);
  }
  return stall;
}

std::string_view Group::Read(int rank, std::uint64_t number) const {
  const Seat::Mailbox& box = seats_[rank].mailboxes[number % 2];
  if (box.size == 0) return {};
  return {reinterpret_cast<const char*>(heap()->Resolve(box.data, box.size)), box.size};
}

void Group::DeclareStuck(std::uint32_t bell, std::string_view waits_for) {
  if (Seat& seat = seats_[rank_]; seat.stuck_at != std::uint64_t{bell} + 1) {
    seat.waits_for = {waits_for};
    seat.stuck_at = std::uint64_t{bell} + 1;
  }

  // One look could see each rank stuck at a different moment. Two that agree cannot.
  const auto look = [this] {
    std::vector<std::uint64_t> tickets;
    for (int rank = 0; rank < size_; ++rank) {
      const Seat& seat = seats_[rank];
      const std::uint64_t ticket = seat.left ? 0 : seat.stuck_at.load();
      if (!seat.left && ticket != std::uint64_t{seat.bell} + 1) return std::vector<std::uint64_t>();
      tickets.push_back(ticket);
    }
    return tickets;
  };
  const std::vector<std::uint64_t> tickets = look();
  if (tickets.empty() || tickets != look()) return;

  std::map<int, std::string> waits;
  for (int rank = 0; rank < size_; ++rank) {
    if (tickets[rank] != 0) waits[rank] = seats_[rank].waits_for.view();
  }
  Fail(Deadlock(waits));
}

void Group::ShareUsage(Pool& pool, std::string_view gpu_uuid) {
  Seat& seat = seats_[rank_];
  Seat::Place& place = seat.places.at(seat.num_places);
  place.name = {pool.Usage().place};
  // The pool may outlive the group, so it holds on to the memory that it writes to.
  pool.OnChange(
      [&place, memory = heap(), file = UsageFile::Create(gpu_uuid)](const MemoryUsage& usage) {
        for (std::size_t i = 0; i < kUsageFields.size(); ++i) {
          place.bytes[i].store(usage.*kUsageFields[i], std::memory_order_relaxed);
        }
        if (file) file->Write(usage);
      });
  ++seat.num_places;
}

std::vector<MemoryUsage> Group::UsageOf(int rank) const {
  const Seat& seat = seats_[rank];
  std::vector<MemoryUsage> places;
  for (const Seat::Place& place : std::span(seat.places).first(seat.num_places)) {
    MemoryUsage& usage = places.emplace_back(MemoryUsage{.place = std::string(place.name.view())});
    for (std::size_t i = 0; i < kUsageFields.size(); ++i) usage.*kUsageFields[i] = place.bytes[i];
  }
  return places;
}

void Group::Leave() {
  if (seats_[rank_].left.exchange(true)) return;
  ++control_->departures;
  RingAll();
  if (!watcher_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  watcher_.join();
  stop_.Close();
  meeting_.links.clear();
  meeting_.listener = {};
}

std::vector<int> Group::Departed() const {
  std::vector<int> ranks;
  for (int rank = 0; control_->departures > 0 && rank < size_; ++rank) {
    if (seats_[rank].left) ranks.push_back(JobRank(rank));
  }
  return ranks;
}

// Sockets show a death at once, but only between rank 0 and the others. Rank 0 may be frozen or
// gone, so the others also try each other's lifelines now and then.
void Group::Watch() {
  const bool tries_lifelines = rank_ > 0 && size_ > 2;
  const int nap = tries_lifelines ? static_cast<int>(kLifelineTick.count()) : -1;
  if (tries_lifelines) seats_[rank_].lifeline.Hold();
  std::vector<pollfd> fds;
  for (const Link& link : meeting_.links) fds.push_back({link.fd(), POLLIN, 0});
  const std::size_t peers = fds.size();
  fds.push_back({meeting_.listener.fd(), POLLIN, 0});
  fds.push_back({stop_.get(), POLLIN, 0});
  while (fds.back().revents == 0) {
    if (poll(fds.data(), fds.size(), nap) < 0) continue;
    for (int peer = 1; tries_lifelines && peer < size_; ++peer) {
      Seat& seat = seats_[peer];
      if (peer != rank_ && seat.lifeline.IsCut() && !seat.left) Fail(Died(JobRank(peer)));
    }
    for (std::size_t peer = 0; peer < peers; ++peer) {
      if (fds[peer].revents == 0) continue;
      fds[peer].fd = -1;
      if (!seats_[peer].left) Fail(Died(JobRank(static_cast<int>(peer))));
    }
    try {
      if (fds[peers].revents != 0) TurnAwayLatecomers();
    } catch (const Error& error) {
      Log().warn("{}", error.what());
      fds[peers].fd = -1;
    }
  }
  seats_[rank_].lifeline.LetGo();
}

void Group::TurnAwayLatecomers() {
  while (const Link link = meeting_.listener.Accept()) link.Send({.kind = Message::Kind::kBusy});
}

}  // namespace gradkv
