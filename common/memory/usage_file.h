// How `gradkv mem` learns what a store holds. Each pool's ledger is mirrored in a small memfd,
// which the same user finds by its name under /proc/PID/fd, and which vanishes with the process.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>

#include "common/core/file_descriptor.h"
#include "gradkv/memory_usage.h"

namespace gradkv {

inline constexpr std::array kUsageFields = {
    &MemoryUsage::weights, &MemoryUsage::gradients, &MemoryUsage::optimizer_state,
    &MemoryUsage::staging, &MemoryUsage::cached,    &MemoryUsage::total,
    &MemoryUsage::peak};

// The file's contents. Other releases read it, so any change takes a new version.
struct UsageRecord {
  static constexpr std::string_view kFileName = "gradkv-usage";
  static constexpr std::uint64_t kVersion = 1;

  std::uint64_t version = kVersion;
  std::array<char, 32> gpu = {};  // Its UUID in lower-case hex. All zeros for the host's memory.
  std::array<std::uint64_t, kUsageFields.size()> bytes = {};
};

class UsageFile {
 public:
  // `gpu_uuid` is empty for the host. Null if the system refuses, since a store works without.
  static std::shared_ptr<UsageFile> Create(std::string_view gpu_uuid);

  UsageFile(FileDescriptor file, UsageRecord* mapped) : file_(std::move(file)), record_(mapped) {}
  UsageFile(const UsageFile&) = delete;
  UsageFile& operator=(const UsageFile&) = delete;
  ~UsageFile();

  // Makes no system call. A reader that catches it midway sees parts that miss their total.
  void Write(const MemoryUsage& usage);

 private:
  FileDescriptor file_;
  UsageRecord* const record_;
};

}  // namespace gradkv
