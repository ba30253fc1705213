#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "gradkv/memory_usage.h"

namespace gradkv::diagnose {

// What the gradkv stores of one process hold.
struct Stores {
  enum class Trouble : std::uint8_t { kNone, kNoSuchProcess, kNoPermission, kUnreadable };

  // Summed by GPU, under its UUID in lower-case hex, and under "" for the host. `peak` is the sum
  // of the stores' peaks. A store that holds nothing in a place, as after closing, is left out.
  std::map<std::string, MemoryUsage> places;
  Trouble trouble = Trouble::kNone;  // With any, there are no places: a part would mislead.
};

// Only reads, and trusts nothing that it finds.
Stores ReadStores(std::int64_t pid);

// Adds the figures, and leaves the place's name.
void AddUsage(MemoryUsage& sum, const MemoryUsage& more);

}  // namespace gradkv::diagnose
