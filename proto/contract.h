// The numbers in store.proto, which both ends must share.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "common/core/tensor.h"

namespace gradkv::wire {

inline constexpr std::uint32_t kProtocol = 7;

// A round ends one chunk after its last gradient has left, so on a slow link this is its overhead.
inline constexpr std::size_t kChunkBytes = std::size_t{128} << 10;

inline constexpr std::size_t kMaxMessageBytes = std::size_t{4} << 20;
inline constexpr std::size_t kMaxPayloadBytes = std::size_t{2} << 20;  // What senders keep to.

// Parsed, what is outside the payload can take fifty times its size.
inline constexpr std::size_t kMaxWorkerHeaderBytes = std::size_t{512} << 10;
inline constexpr int kMaxPartsPerMessage = 4096;
inline constexpr std::size_t kMaxRunsPerMessage = 32768;  // What senders keep to.
inline constexpr int kMaxOptimizersPerMessage = 512;  // What senders keep to, in Parts and AddKeys.

inline constexpr std::size_t kMaxGatherBytes = std::size_t{64} << 20;  // Of all ranks together.
inline constexpr std::size_t kMaxFailureBytes = 2000;  // Escaped, it must fit gRPC's trailers.
inline constexpr int kMaxServers = 256;

inline constexpr std::string_view kDefaultAddress = "127.0.0.1:29600";
inline constexpr std::string_view kOwnStatus = "gradkv";  // See Exchange.

// How long a silent peer is given.
inline constexpr std::chrono::duration<double> kDefaultKeepalive = std::chrono::seconds(30);

constexpr std::size_t ChunkElements(std::size_t element_bytes) {
  return kChunkBytes / element_bytes;
}

constexpr std::size_t CountChunks(std::size_t elements, std::size_t element_bytes) {
  return std::max<std::size_t>(1, CeilDiv(elements, ChunkElements(element_bytes)));
}

}  // namespace gradkv::wire
