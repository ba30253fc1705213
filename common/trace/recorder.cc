#include "common/trace/recorder.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/log.h"
#include "common/core/thread.h"

namespace gradkv::trace {
namespace {

constexpr std::chrono::milliseconds kWriteEvery{200};
constexpr std::size_t kWriteAtEvents = 4096;
constexpr std::size_t kMostEvents = 65536;

std::mutex& FileMutex() {
  static auto* const mu = new std::mutex;  // The writer may outlive statics.
  return *mu;
}

}  // namespace

std::int64_t NowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The wall clock is read once, so that a step of it cannot turn a span inside out.
Recorder::Recorder()
    : epoch_ns_(
          std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count() -
          NowNs()) {}

Track* Recorder::Open(const std::string& path, TraceFile::Role role, const Json& facts) {
  [[maybe_unused]] static const int registered = [] {
    // A child that kept the file would keep its locks, and the next run would not replace it.
    pthread_atfork([] { FileMutex().lock(); }, [] { FileMutex().unlock(); },
                   [] {
                     internal::on = false;
                     internal::Enter(nullptr);
                     if (Recorder* const parents = instance_.exchange(nullptr)) {
                       parents->file_.reset();
                     }
                     FileMutex().unlock();
                   });
    return std::atexit([] {
      Recorder* const recorder = Find();
      if (recorder == nullptr) return;
      recorder->Flush();
      const std::scoped_lock lock(FileMutex());
      recorder->exiting_ = true;  // Or the exit could cut a write short.
    });
  }();

  if (Recorder* const recorder = Find()) recorder->Flush();
  const std::scoped_lock lock(FileMutex());
  Recorder* recorder = Find();
  std::unique_ptr<TraceFile> file;
  if (recorder == nullptr || !recorder->file_->IsAt(path)) {
    file = std::make_unique<TraceFile>(path, role);
  }
  if (recorder == nullptr) {
    std::unique_ptr<Recorder> made(new Recorder);
    StartThread([writer = made.get()] { writer->WriteNowAndThen(); }).detach();
    recorder = made.release();
  }
  if (file) recorder->file_ = std::move(file);
  recorder->role_ = role;
  instance_ = recorder;
  internal::on = true;
  return &recorder->tracks_.try_emplace(facts, facts).first->second;
}

void Recorder::Add(Event event) {
  const std::scoped_lock lock(mu_);
  if (events_.size() >= kMostEvents) {
    dropped_ = true;
    return;
  }
  if (event.row == Event::kSendingRow) {
    auto row = std::ranges::find_if(sending_until_ns_,
                                    [&](std::int64_t until) { return until <= event.start_ns; });
    if (row == sending_until_ns_.end()) row = sending_until_ns_.emplace(row);
    *row = event.end_ns;
    event.row += static_cast<int>(row - sending_until_ns_.begin());
  }
  events_.push_back(std::move(event));
  if (events_.size() == 1 || events_.size() == kWriteAtEvents) added_.notify_one();
}

void Recorder::WriteNowAndThen() {
  while (true) {
    std::unique_lock lock(mu_);
    added_.wait(lock, [this] { return !events_.empty(); });
    added_.wait_until(lock, std::chrono::system_clock::now() + kWriteEvery,
                      [this] { return events_.size() >= kWriteAtEvents; });
    lock.unlock();
    Flush();
  }
}

// A trace is not worth a job, so from here on a failure is a warning.
void Recorder::Flush() noexcept {
  const std::scoped_lock file_lock(FileMutex());
  std::unique_lock lock(mu_);
  std::vector<Event> events = std::exchange(events_, {});
  const bool dropped = std::exchange(dropped_, false);
  lock.unlock();
  if (events.empty() || exiting_) return;
  try {
    Write(std::move(events), dropped);
  } catch (const std::exception& error) {
    owes_gap_ = true;
    Warn(error.what());
  }
}

void Recorder::Write(std::vector<Event> events, bool dropped) {
  // A server outlives runs, and their files are often moved away.
  if (role_ == TraceFile::Role::kServer && !file_->IsAt(file_->path())) {
    file_ = std::make_unique<TraceFile>(file_->path(), role_);
  }
  std::string lines = FormatEvents(std::move(events), epoch_ns_);
  if (dropped || owes_gap_) lines += FormatGap("a process could not write them");
  const TraceFile::Outcome outcome = file_->Append(lines);
  owes_gap_ = outcome == TraceFile::Outcome::kLocked;

  const std::string path = Quote(file_->path().string());
  if (outcome == TraceFile::Outcome::kFull) {
    Warn(fmt::format("the trace {} has reached {}, and takes no more spans. Trace a shorter run.",
                     path, FormatBytes(TraceFile::kMaxBytes)));
  } else if (outcome == TraceFile::Outcome::kLocked) {
    Warn(
        fmt::format("the trace {} loses spans: another process, which may be stopped, keeps it "
                    "locked.",
                    path));
  } else if (dropped) {
    Warn(
        fmt::format("the trace {} loses spans: they come faster than it is written. Put it on a "
                    "faster disk.",
                    path));
  }
}

void Recorder::Warn(const std::string& message) {
  if (std::exchange(warned_, message) != message) Log().warn("{}", message);
}

}  // namespace gradkv::trace
