#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/diagnose/live/nvml_abi.h"

namespace gradkv::diagnose::nvml {

template <typename Value>
struct Answer {
  Status status = Status::kSuccess;
  Value value = {};  // As made, after a failure.

  bool ok() const { return status == Status::kSuccess; }
};

struct Memory {
  std::uint64_t total = 0;
  std::uint64_t used = 0;
  std::optional<std::uint64_t> reserved = {};  // An old driver counts it in `used`.
};

// The driver's management library, opened at run time. It hides the differences between drivers;
// a function that this one lacks answers kFunctionNotFound.
class Library {
 public:
  Library();  // Throws kUnavailable if there is no driver or no GPU.
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library();

  std::string Explain(Status status) const;

  unsigned count() const { return count_; }
  Answer<Handle> Open(unsigned index) const;
  std::vector<Handle> MigInstances(Handle gpu) const;  // Those that this user may see.

  Answer<std::string> Name(Handle gpu) const;
  Answer<std::string> Uuid(Handle gpu) const;
  Answer<Memory> ReadMemory(Handle gpu) const;
  Answer<unsigned> BusyPercent(Handle gpu) const;
  Answer<unsigned> PcieKibPerSecond(Handle gpu, unsigned direction) const;  // Takes 20 ms.
  bool DrivesDisplay(Handle gpu) const;
  bool InMigMode(Handle gpu) const;

  // `kind` is "Compute", "Graphics" or "MPSCompute".
  Answer<std::vector<ProcessEntry>> Processes(Handle gpu, std::string_view kind) const;
  Answer<std::string> ProcessName(unsigned pid) const;

 private:
  bool Has(const std::string& function) const;

  template <typename... Args>
  Status Call(const std::string& function, Args... args) const;

  template <typename Subject>
  Answer<std::string> Text(const char* function, Subject subject, unsigned capacity) const;

  void* const handle_;  // Never closed: the library may have threads of its own.
  unsigned count_ = 0;
};

}  // namespace gradkv::diagnose::nvml
