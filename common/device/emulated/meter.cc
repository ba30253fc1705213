#include "common/device/emulated/meter.h"

#include <iterator>

#include "common/device/device.h"

namespace gradkv {
namespace emulated {

Meter& Meter::Get() {
  static auto* const meter = new Meter;  // Static objects may free pinned memory at exit.
  return *meter;
}

void Meter::AddPinned(const void* data, std::size_t bytes) {
  const std::scoped_lock lock(mu_);
  pinned_.emplace(reinterpret_cast<std::uintptr_t>(data), bytes);
}

void Meter::RemovePinned(const void* data) {
  const std::scoped_lock lock(mu_);
  pinned_.erase(reinterpret_cast<std::uintptr_t>(data));
}

bool Meter::IsPinned(const void* data) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::scoped_lock lock(mu_);
  const auto after = pinned_.upper_bound(address);
  return after != pinned_.begin() && address - std::prev(after)->first < std::prev(after)->second;
}

void Meter::CountMove(const void* to, const void* from, std::size_t bytes) {
  const bool down = IsPinned(to);
  if (down != IsPinned(from)) (down ? bytes_down : bytes_up) += bytes;
}

}  // namespace emulated

EmulatedCounts CountEmulated() {
  const emulated::Meter& meter = emulated::Meter::Get();
  return {meter.collectives, meter.host_waits, meter.bytes_down, meter.bytes_up};
}

void HoldEmulated(bool held) { emulated::Meter::Get().held = held; }

}  // namespace gradkv
