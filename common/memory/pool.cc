#include "common/memory/pool.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "common/core/bytes.h"
#include "common/core/error.h"

namespace gradkv {

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  if (this == &other) return *this;
  if (pool_) pool_->Release(*this);
  pool_ = std::move(other.pool_);
  data_ = std::exchange(other.data_, nullptr);
  size_ = std::exchange(other.size_, 0);
  purpose_ = other.purpose_;
  adopted_ = other.adopted_;
  return *this;
}

Buffer::~Buffer() {
  if (pool_) pool_->Release(*this);
}

template <typename Change>
void Pool::Record(const Change& change) {
  const std::scoped_lock lock(mu_);
  change(ledger_);
  if (observe_) observe_(ledger_.usage());
}

void Buffer::Repurpose(Purpose purpose) {
  pool_->Record([&](Ledger& ledger) {
    ledger.Remove(purpose_, size_);
    ledger.Add(purpose, size_);
  });
  purpose_ = purpose;
}

void Buffer::Abandon() noexcept {
  if (!pool_) return;
  std::exchange(pool_, nullptr)->Record([this](Ledger& ledger) { ledger.Remove(purpose_, size_); });
}

Pool::Pool(std::string place, std::shared_ptr<MemorySource> source,
           std::optional<std::size_t> limit)
    : source_(std::move(source)), limit_(limit), ledger_(std::move(place)) {}

Buffer Pool::TryAllocate(std::size_t bytes, Purpose purpose) {
  const bool shard = purpose == Purpose::kWeights || purpose == Purpose::kOptimizerState;
  return Take(bytes, purpose,
              [&] { return shard ? source_->AllocateShard(bytes) : source_->Allocate(bytes); });
}

Buffer Pool::Adopt(std::size_t bytes, Purpose purpose, const std::function<void*()>& take) {
  Buffer buffer = Take(bytes, purpose, take);
  if (!buffer) throw Shortage(bytes);
  buffer.adopted_ = true;
  return buffer;
}

Buffer Pool::Take(std::size_t bytes, Purpose purpose, const std::function<void*()>& take) {
  Buffer buffer;
  Record([&](Ledger& ledger) {
    if (limit_ && ledger.usage().total + bytes > *limit_) return;
    buffer.data_ = static_cast<std::byte*>(take());
    if (buffer.data_ == nullptr) return;
    buffer.pool_ = shared_from_this();
    buffer.size_ = bytes;
    buffer.purpose_ = purpose;
    ledger.Add(purpose, bytes);
  });
  return buffer;
}

Buffer Pool::Allocate(std::size_t bytes, Purpose purpose) {
  if (Buffer buffer = TryAllocate(bytes, purpose)) return buffer;
  std::function<void()> make_room;
  {
    const std::scoped_lock lock(mu_);
    make_room = make_room_;
  }
  if (make_room) {
    make_room();
    if (Buffer buffer = TryAllocate(bytes, purpose)) return buffer;
  }
  throw Shortage(bytes);
}

Error Pool::Shortage(std::size_t bytes) const {
  const MemoryUsage usage = Usage();
  const bool limited = limit_ && usage.total + bytes > *limit_;
  return MakeError(
      ErrorCode::kResourceExhausted,
      "out of memory on {}: asked for {}, the store holds {}, and {} is free{}", usage.place,
      FormatBytes(bytes), FormatBytes(usage.total), FormatBytes(FreeBytes()),
      limited ? fmt::format(" under its memory_limit of {}. Raise memory_limit, or share the keys "
                            "among more workers.",
                            FormatBytes(*limit_))
              : ". Free some memory there, or use smaller keys or a rule with less state.");
}

void Pool::set_limit(std::size_t bytes) {
  const std::scoped_lock lock(mu_);
  limit_ = bytes;
}

std::size_t Pool::FreeBytes() const {
  const std::size_t free = source_->FreeBytes();
  return limit_ ? std::min(free, *limit_ - Usage().total) : free;
}

// Freeing may wait for a GPU, so it holds no lock.
void Pool::Release(const Buffer& buffer) noexcept {
  if (!buffer.adopted_) source_->Free(buffer.data_, buffer.size_);
  Record([&](Ledger& ledger) { ledger.Remove(buffer.purpose_, buffer.size_); });
}

MemoryUsage Pool::Usage() const {
  const std::scoped_lock lock(mu_);
  return ledger_.usage();
}

void Pool::ResetPeak() {
  Record([](Ledger& ledger) { ledger.ResetPeak(); });
}

void Pool::OnShortage(std::function<void()> make_room) {
  const std::scoped_lock lock(mu_);
  make_room_ = std::move(make_room);
}

void Pool::OnChange(std::function<void(const MemoryUsage&)> observe) {
  Record([&](Ledger& /*unchanged*/) { observe_ = std::move(observe); });
}

std::shared_ptr<void> ShareWithUser(Buffer buffer) {
  return std::shared_ptr<Buffer>(new Buffer(std::move(buffer)), [pid = getpid()](Buffer* held) {
    if (getpid() == pid) delete held;
  });
}

}  // namespace gradkv
