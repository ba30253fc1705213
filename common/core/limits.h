// The stated limits. docs/limits.md lists them; an error names the one that it hit.
#pragma once

#include <chrono>
#include <cstddef>

namespace gradkv {

inline constexpr int kMaxWorkers = 1024;
inline constexpr std::size_t kMaxKeys = 65536;
inline constexpr std::size_t kMaxNameBytes = 256;
inline constexpr std::size_t kMaxDimensions = 16;
inline constexpr std::size_t kMaxBuiltElements = std::size_t{1} << 38;  // Of a key that is built.
inline constexpr std::size_t kMaxDevices = 32;  // Tensors that one worker gives for one key.

inline constexpr std::size_t kMaxMetadataBytes = std::size_t{1} << 20;  // Of a checkpoint.
inline constexpr std::size_t kMaxManifestBytes = std::size_t{256} << 20;

// What may wait behind earlier calls of the same keys.
inline constexpr std::size_t kMaxQueuedCalls = 4096;
inline constexpr std::size_t kMaxQueuedBytes = std::size_t{64} << 20;

inline constexpr std::chrono::milliseconds kWaitTick{100};  // Between looks at Ctrl-C.
inline constexpr std::chrono::seconds kStallWarningEvery{60};
inline constexpr std::chrono::seconds kDeadlockAfter{1};
inline constexpr std::chrono::seconds kBusyNameWait{45};
inline constexpr std::chrono::seconds kHastyClose{2};
inline constexpr std::chrono::seconds kHaltWait{5};  // For a failed store's GPU work to stop.

}  // namespace gradkv
