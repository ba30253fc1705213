// The part of NVML's binary interface that gradkv uses, so that it builds without nvml.h.
// tests/fake_nvml checks all of it against NVIDIA's header.
#pragma once

#include <cstdint>

namespace gradkv::diagnose::nvml {

using Handle = struct OpaqueDevice*;

enum class Status : int {
  kSuccess = 0,
  kNotSupported = 3,
  kNoPermission = 4,
  kInsufficientSize = 7,
  kFunctionNotFound = 13,
  kOperatingSystem = 17,  // Blocked by a cgroup.
  kDriverMismatch = 18,
  kArgumentVersionMismatch = 25,
};

inline constexpr unsigned kPcieTx = 0;
inline constexpr unsigned kPcieRx = 1;
inline constexpr unsigned kEnabled = 1;
inline constexpr unsigned kTextBytes = 96;  // Of a GPU's name or UUID.
inline constexpr std::uint64_t kNotAvailable = ~std::uint64_t{0};

struct MemoryV1 {
  std::uint64_t total, free, used;  // `used` includes the driver's reserve.
};

struct MemoryV2 {
  static constexpr unsigned kVersion = 0x02000028;

  unsigned version = kVersion;
  std::uint64_t total = 0, reserved = 0, free = 0, used = 0;
};

struct Utilization {
  unsigned gpu, memory;
};

// How an entry of a process list starts. Its length depends on the driver.
struct ProcessEntry {
  static constexpr unsigned kV1Bytes = 16;
  static constexpr unsigned kV2Bytes = 24;
  static constexpr unsigned kWideBytes = 32;

  unsigned pid;
  std::uint64_t used;
};

}  // namespace gradkv::diagnose::nvml
