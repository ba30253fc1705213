#include "common/trace/trace.h"

#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <new>
#include <optional>

#include "common/core/text.h"
#include "common/trace/ranges.h"
#include "common/trace/recorder.h"

namespace gradkv::trace {
namespace {

// A server's shorter pauses are left as gaps between its messages.
constexpr std::int64_t kShortestServerWaitNs = 200'000;

struct Total {
  std::int64_t ns = 0;
  std::size_t spans = 0;
  Subject subject;  // The first span's, with the bytes of all.
};

struct Totals {
  std::int64_t start_ns = 0;
  std::array<Total, kKindNames.size()> by_kind = {};
};

struct ThreadState {
  Track* track = nullptr;
  int row = 0;
  std::optional<Totals> batch;
};

thread_local ThreadState this_thread;

std::atomic<Track*> server = nullptr;
std::atomic<Track*> of_all_threads = nullptr;
std::atomic<int> server_messages = 0;  // Being handled.
std::atomic<std::int64_t> server_active_ns = 0;

void Emit(const Track* track, int row, Kind kind, const char* name, std::int64_t start_ns,
          std::int64_t end_ns, const Subject& subject) noexcept {
  Recorder* const recorder = Recorder::Find();
  if (recorder == nullptr) return;  // The span began before a fork.
  try {
    recorder->Add({track, row, kind, name, start_ns, end_ns, subject.bytes,
                   std::string(subject.key), subject.round, subject.keys});
  } catch (const std::bad_alloc&) {
    return;  // The job will report that itself.
  }
}

int ThisRow() {
  if (this_thread.row == 0) this_thread.row = gettid();
  return this_thread.row;
}

// No thread of a server waits for a round, so its waits are the times when none has a message.
void BeginServerMessage(const Track* track, std::int64_t now_ns) {
  if (server_messages++ > 0) return;
  const std::int64_t since_ns = server_active_ns;
  if (now_ns - since_ns >= kShortestServerWaitNs) {
    Emit(track, Event::kWaitingRow, Kind::kWait, NameOf(Kind::kWait), since_ns, now_ns, {});
  }
}

void EndServerMessage(std::int64_t now_ns) {
  std::int64_t latest_ns = server_active_ns;
  while (latest_ns < now_ns && !server_active_ns.compare_exchange_weak(latest_ns, now_ns)) {
  }
  --server_messages;
}

Track* OpenServer(std::string_view address, TraceFile::Role role) {
  const std::optional<std::string> path = GetEnv("GRADKV_TRACE");
  if (!path) return nullptr;
  server_active_ns = NowNs();
  return server = Recorder::Open(
             *path, role, {{"name", fmt::format("server {}", address)}, {"server", address}});
}

}  // namespace

Track* internal::Current() {
  return this_thread.track != nullptr ? this_thread.track : of_all_threads.load();
}

Track* internal::Enter(Track* track) { return std::exchange(this_thread.track, track); }

void BecomeRank(std::string_view job, int rank, int world_size) {
  const std::optional<std::string> path = GetEnv("GRADKV_TRACE");
  if (!path) return;
  this_thread.row = 0;  // It may be a parent's.
  this_thread.track = Recorder::Open(*path, TraceFile::Role::kWorker,
                                     {{"name", fmt::format("rank {}", rank)},
                                      {"rank", rank},
                                      {"world_size", world_size},
                                      {"job", job}});
}

void BecomeServer(std::string_view address) {
  of_all_threads = OpenServer(address, TraceFile::Role::kServer);
}

Track* OpenServerTrack(std::string_view address) {
  return OpenServer(address, TraceFile::Role::kWorker);
}

void Flush() {
  if (Recorder* const recorder = Recorder::Find()) recorder->Flush();
}

void Span::Begin(Kind kind, const Subject& subject, const char* name) {
  track_ = internal::Current();
  if (track_ == nullptr) return;
  kind_ = kind;
  name_ = name != nullptr ? name : NameOf(kind);
  subject_ = subject;
  PushRange(name_);
  start_ns_ = NowNs();
  if (kind == Kind::kCall && track_ == server) BeginServerMessage(track_, start_ns_);
}

void Span::End() noexcept {
  const std::int64_t end_ns = NowNs();
  PopRange();
  if (this_thread.batch) {
    Total& total = this_thread.batch->by_kind[static_cast<std::size_t>(kind_)];
    const std::size_t bytes = total.subject.bytes + subject_.bytes;
    if (total.spans++ == 0) total.subject = subject_;
    total.subject.bytes = bytes;
    total.ns += end_ns - start_ns_;
    return;
  }
  if (kind_ == Kind::kCall && track_ == server) EndServerMessage(end_ns);
  Emit(track_, ThisRow(), kind_, name_, start_ns_, end_ns, subject_);
}

void Batch::Begin() {
  track_ = internal::Current();
  if (track_ != nullptr) this_thread.batch = {.start_ns = NowNs()};
}

void Batch::End() noexcept {
  const Totals totals = std::exchange(this_thread.batch, std::nullopt).value_or(Totals{});
  std::int64_t start_ns = totals.start_ns;
  for (std::size_t i = 0; i < totals.by_kind.size(); ++i) {
    const auto& [ns, spans, subject] = totals.by_kind[i];
    if (spans == 0) continue;
    Emit(track_, ThisRow(), static_cast<Kind>(i), kKindNames[i], start_ns, start_ns + ns, subject);
    start_ns += ns;
  }
}

Sending::Sending(Track& track, std::size_t bytes)
    : track_(&track), start_ns_(NowNs()), bytes_(bytes) {}

void Sending::Record() const noexcept {
  Emit(track_, Event::kSendingRow, Kind::kSend, NameOf(Kind::kSend), start_ns_, NowNs(),
       {.bytes = bytes_});
}

}  // namespace gradkv::trace
