#include "common/memory/pool.h"

#include <unistd.h>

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
  return *this;
}

Buffer::~Buffer() {
  if (pool_) pool_->Release(*this);
}

void Buffer::Abandon() noexcept {
  if (pool_) std::exchange(pool_, nullptr)->Forget(*this);
}

Pool::Pool(std::string place, std::shared_ptr<MemorySource> source,
           std::optional<std::size_t> limit)
    : source_(std::move(source)), limit_(limit), ledger_(std::move(place)) {}

Buffer Pool::Allocate(std::size_t bytes, Purpose purpose) {
  const std::scoped_lock lock(mu_);
  const MemoryUsage& usage = ledger_.usage();
  if (limit_ && usage.total + bytes > *limit_) {
    throw MakeError(ErrorCode::kResourceExhausted,
                    "out of memory on {}: asked for {}, the store holds {}, and {} is free under "
                    "its memory_limit of {}. Raise memory_limit, or share the keys among more "
                    "workers.",
                    usage.place, FormatBytes(bytes), FormatBytes(usage.total),
                    FormatBytes(*limit_ - usage.total), FormatBytes(*limit_));
  }
  Buffer buffer;
  buffer.data_ = static_cast<std::byte*>(source_->Allocate(bytes));
  if (buffer.data_ == nullptr) {
    throw MakeError(ErrorCode::kResourceExhausted,
                    "out of memory on {}: asked for {}, the store holds {}, and {} is free. Free "
                    "some memory there, or use smaller keys or a rule with less state.",
                    usage.place, FormatBytes(bytes), FormatBytes(usage.total),
                    FormatBytes(source_->FreeBytes()));
  }
  buffer.pool_ = shared_from_this();
  buffer.size_ = bytes;
  buffer.purpose_ = purpose;
  ledger_.Add(purpose, bytes);
  return buffer;
}

void Pool::Release(const Buffer& buffer) noexcept {
  const std::scoped_lock lock(mu_);
  source_->Free(buffer.data_, buffer.size_);
  ledger_.Remove(buffer.purpose_, buffer.size_);
}

void Pool::Forget(const Buffer& buffer) noexcept {
  const std::scoped_lock lock(mu_);
  ledger_.Remove(buffer.purpose_, buffer.size_);
}

MemoryUsage Pool::Usage() const {
  const std::scoped_lock lock(mu_);
  return ledger_.usage();
}

std::shared_ptr<void> ShareWithUser(Buffer buffer) {
  return std::shared_ptr<Buffer>(new Buffer(std::move(buffer)), [pid = getpid()](Buffer* held) {
    if (getpid() == pid) delete held;
  });
}

}  // namespace gradkv
