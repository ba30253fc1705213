#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "common/trace/event.h"
#include "common/trace/trace_file.h"

namespace gradkv::trace {

std::int64_t NowNs();

// A process's events, and the thread that writes them, so that no round waits for a disk or for
// another process's lock. Thread-safe, and never destroyed. A forked child starts with none.
class Recorder {
 public:
  static Recorder* Find() { return instance_; }

  // The track with these `facts`, which include its name. From now on all events go to
  // `path`. Throws if it cannot be written.
  static Track* Open(const std::string& path, TraceFile::Role role, const Json& facts);

  // Drops the event if too many wait. One in kSendingRow moves to the first such row that is free.
  void Add(Event event);
  void Flush() noexcept;

 private:
  Recorder();

  void WriteNowAndThen();
  void Write(std::vector<Event> events, bool dropped);
  void Warn(const std::string& message);

  static inline std::atomic<Recorder*> instance_ = nullptr;

  const std::int64_t epoch_ns_;

  // These are under FileMutex(), which is taken before mu_.
  std::unique_ptr<TraceFile> file_;
  TraceFile::Role role_ = TraceFile::Role::kWorker;
  std::map<Json, Track> tracks_;
  std::string warned_;
  bool owes_gap_ = false;
  bool exiting_ = false;

  std::mutex mu_;
  std::condition_variable added_;
  std::vector<Event> events_;
  std::vector<std::int64_t> sending_until_ns_;  // By row.
  bool dropped_ = false;
};

}  // namespace gradkv::trace
