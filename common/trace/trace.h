// The timeline that GRADKV_TRACE asks for. See docs/tracing.md.
//
// A *track* is a rank or a server. A thread's spans go to the track whose Scope it is in. Until a
// process has a track, everything here costs a branch, and reads no clock.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace gradkv::trace {

// Where spans overlap, the summary counts the time for the later kind.
enum class Kind : std::uint8_t { kCall, kWait, kPoll, kSend, kCopy, kSum, kUpdate, kSumUpdate };

inline constexpr std::array kKindNames = {"call", "wait", "poll",   "send",
                                          "copy", "sum",  "update", "sum+update"};

constexpr const char* NameOf(Kind kind) { return kKindNames[static_cast<std::size_t>(kind)]; }

struct Track;

// What a span is about. Zero and empty mean unknown.
struct Subject {
  std::size_t bytes = 0;
  std::string_view key = {};  // Must outlive the span.
  std::uint64_t round = 0;
  std::size_t keys = 0;  // If `key` stands for several.
};

namespace internal {
inline std::atomic<bool> on = false;
Track* Current();
Track* Enter(Track* track);  // Returns the thread's previous one.
}  // namespace internal

inline bool On() { return internal::on.load(std::memory_order_relaxed); }

// Null if this thread is not traced.
inline Track* Current() { return On() ? internal::Current() : nullptr; }

// Both read GRADKV_TRACE, and throw if that file cannot be written. The first puts this thread on
// the rank's track, for the rest of a Scope. The second is for every thread of the process.
void BecomeRank(std::string_view job, int rank, int world_size);
void BecomeServer(std::string_view address);

// For a server inside a worker, whose threads each enter a Scope. Null without GRADKV_TRACE.
Track* OpenServerTrack(std::string_view address);

// Writes what has been recorded, as a thread also does now and then, and the process as it exits.
void Flush();

struct FlushAtEnd {
  ~FlushAtEnd() { Flush(); }
};

class Scope {
 public:
  Scope() : entered_(true), outer_(internal::Enter(nullptr)) {}
  explicit Scope(Track* track)
      : entered_(track != nullptr), outer_(entered_ ? internal::Enter(track) : nullptr) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
    if (entered_) internal::Enter(outer_);
  }

 private:
  const bool entered_;
  Track* const outer_;
};

// Lasts as long as the object, and is an NVTX range too. `name` is a literal; by default the
// kind's.
class Span {
 public:
  explicit Span(Kind kind, const Subject& subject = {}, const char* name = nullptr) {
    if (On()) [[unlikely]] {
      Begin(kind, subject, name);
    }
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (track_ != nullptr) [[unlikely]] {
      End();
    }
  }

  explicit operator bool() const { return track_ != nullptr; }
  void set_subject(const Subject& subject) { subject_ = subject; }

 private:
  void Begin(Kind kind, const Subject& subject, const char* name);
  void End() noexcept;

  Track* track_ = nullptr;
  Kind kind_ = Kind::kCall;
  const char* name_ = nullptr;
  std::int64_t start_ns_ = 0;
  Subject subject_;
};

// A call of the store: a Scope and its span.
class Call {
 public:
  Call(Track* track, const char* name) : scope_(track), span_(Kind::kCall, {}, name) {}

  explicit operator bool() const { return static_cast<bool>(span_); }
  void Describe(std::string key, std::size_t keys, std::size_t bytes) {
    key_ = std::move(key);
    span_.set_subject({.bytes = bytes, .key = key_, .keys = keys});
  }

 private:
  const Scope scope_;
  std::string key_;
  Span span_;
};

// For a loop over many small keys. This thread's spans, which must not nest, add up to one of each
// kind, and those are laid end to end.
class Batch {
 public:
  Batch() {
    if (On()) [[unlikely]] {
      Begin();
    }
  }
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch() {
    if (track_ != nullptr) [[unlikely]] {
      End();
    }
  }

 private:
  void Begin();
  void End() noexcept;

  Track* track_ = nullptr;
};

// A message on its way. Unlike a span it may end on another thread, and overlap others.
class Sending {
 public:
  Sending() = default;
  Sending(Track& track, std::size_t bytes);

  void End() const {
    if (track_ != nullptr) [[unlikely]] {
      Record();
    }
  }

 private:
  void Record() const noexcept;

  Track* track_ = nullptr;
  std::int64_t start_ns_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace gradkv::trace
