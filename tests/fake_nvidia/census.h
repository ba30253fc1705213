// What a test can ask the fake driver. It needs none of NVIDIA's headers.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <optional>

namespace gradkv::fake {

// Of this process.
struct Census {
  std::uint64_t ever_opened = 0;  // A bit for each GPU that has had a context.
  std::size_t contexts = 0;
  std::size_t objects = 0;  // Allocations, pins, streams, events, modules and communicators.
  std::size_t device_bytes = 0;
  std::size_t pinned_bytes = 0;
  std::size_t collectives = 0;  // Queued so far.
};

// Nothing unless the fake is the driver that this process has loaded.
inline std::optional<Census> TakeCensus() {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* const take = driver == nullptr ? nullptr : dlsym(driver, "FakeNvidiaCensus");
  if (take == nullptr) return std::nullopt;
  Census census;
  reinterpret_cast<void (*)(Census*)>(take)(&census);
  return census;
}

}  // namespace gradkv::fake
