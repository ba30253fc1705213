#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/memory/ledger.h"
#include "gradkv/error.h"

namespace gradkv {

// Where a pool's memory comes from. Threads may share one.
class MemorySource {
 public:
  virtual ~MemorySource() = default;

  // Uninitialised, and aligned to a cache line at least. Null if the place is full.
  virtual void* Allocate(std::size_t bytes) = 0;
  virtual void Free(void* data, std::size_t bytes) noexcept = 0;

  // For values and state, which last, and are freed only once nothing uses them.
  virtual void* AllocateShard(std::size_t bytes) { return Allocate(bytes); }

  // What the place has left, for messages.
  virtual std::size_t FreeBytes() = 0;
};

class Pool;

// Owns memory from a pool, and keeps that pool alive.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }
  explicit operator bool() const { return pool_ != nullptr; }

  void Repurpose(Purpose purpose);

  // Takes the memory off the ledger without freeing it, for other workers that still read it.
  void Abandon() noexcept;

 private:
  friend class Pool;

  std::shared_ptr<Pool> pool_;
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  Purpose purpose_ = Purpose::kStaging;
  bool adopted_ = false;
};

// The only way to memory in one place, so that its ledger and its limit see every byte.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  Pool(std::string place, std::shared_ptr<MemorySource> source, std::optional<std::size_t> limit);

  // Throws kResourceExhausted with the bytes asked, held and free.
  Buffer Allocate(std::size_t bytes, Purpose purpose);

  // Empty if there is no room as things are.
  Buffer TryAllocate(std::size_t bytes, Purpose purpose);

  // As Allocate, for memory that does not come from the source and is never given back to it.
  // `take` is called if the limit allows, and returns it, or null if the place is full.
  Buffer Adopt(std::size_t bytes, Purpose purpose, const std::function<void*()>& take);

  // What could still be allocated.
  std::size_t FreeBytes() const;
  std::optional<std::size_t> limit() const { return limit_; }
  void set_limit(std::size_t bytes);  // Before the first allocation.

  MemoryUsage Usage() const;
  void ResetPeak();

  // Allocate calls `make_room` before it gives up.
  void OnShortage(std::function<void()> make_room);

  // `observe` sees the usage now and after every change. It may not call the pool.
  void OnChange(std::function<void(const MemoryUsage&)> observe);

 private:
  friend class Buffer;

  Buffer Take(std::size_t bytes, Purpose purpose, const std::function<void*()>& take);
  Error Shortage(std::size_t bytes) const;
  void Release(const Buffer& buffer) noexcept;

  template <typename Change>
  void Record(const Change& change);

  const std::shared_ptr<MemorySource> source_;
  std::optional<std::size_t> limit_;
  mutable std::mutex mu_;
  Ledger ledger_;
  std::function<void()> make_room_;
  std::function<void(const MemoryUsage&)> observe_;
};

// For memory that the user holds. A forked child that drops it leaves the parent's pool alone.
std::shared_ptr<void> ShareWithUser(Buffer buffer);

}  // namespace gradkv
