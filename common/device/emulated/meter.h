#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>

namespace gradkv::emulated {

// Counts for the whole process. See EmulatedCounts.
class Meter {
 public:
  static Meter& Get();

  // Pinned memory is the host's side of the bus. All other memory may be a device's.
  void AddPinned(const void* data, std::size_t bytes);
  void RemovePinned(const void* data);
  void CountMove(const void* to, const void* from, std::size_t bytes);

  std::atomic<std::uint64_t> collectives = 0;
  std::atomic<std::uint64_t> host_waits = 0;
  std::atomic<std::uint64_t> bytes_down = 0;
  std::atomic<std::uint64_t> bytes_up = 0;
  std::atomic<bool> held = false;

 private:
  bool IsPinned(const void* data);

  std::mutex mu_;
  std::map<std::uintptr_t, std::size_t> pinned_;
};

}  // namespace gradkv::emulated
