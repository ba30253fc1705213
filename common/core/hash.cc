#include "common/core/hash.h"

#include <spdlog/fmt/fmt.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace gradkv {

std::string HashName(std::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::uint64_t HashBytes(const void* data, std::size_t bytes) { return XXH3_64bits(data, bytes); }

}  // namespace gradkv
