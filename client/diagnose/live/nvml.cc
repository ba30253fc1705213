#include "client/diagnose/live/nvml.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv::diagnose::nvml {
namespace {

Error NoGpus(std::string_view why) {
  return MakeError(ErrorCode::kUnavailable,
                   "{}. To explain output saved from a machine with GPUs, pass it as a file: "
                   "`nvidia-smi > gpus.txt` there, then `gradkv mem gpus.txt`.",
                   why);
}

}  // namespace

bool Library::Has(const std::string& function) const {
  return dlsym(handle_, function.c_str()) != nullptr;
}

template <typename... Args>
Status Library::Call(const std::string& function, Args... args) const {
  void* const address = dlsym(handle_, function.c_str());
  if (address == nullptr) return Status::kFunctionNotFound;
  return reinterpret_cast<Status (*)(Args...)>(address)(args...);
}

template <typename Subject>
Answer<std::string> Library::Text(const char* function, Subject subject, unsigned capacity) const {
  std::vector<char> text(capacity + 1);
  const Status status = Call(function, subject, text.data(), capacity);
  return {status, status == Status::kSuccess ? text.data() : ""};
}

Library::Library() : handle_(dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL)) {
  if (handle_ == nullptr) {
    throw NoGpus(fmt::format("there is no NVIDIA driver here ({})", Printable(dlerror())));
  }
  if (const Status status = Call("nvmlInit_v2"); status != Status::kSuccess) {
    throw NoGpus(fmt::format(
        "the NVIDIA driver does not answer ({}){}", Explain(status),
        status == Status::kDriverMismatch ? ". After an upgrade of the driver, reboot" : ""));
  }
  const Status status = Call("nvmlDeviceGetCount_v2", &count_);
  if (status == Status::kSuccess && count_ > 0) return;
  const std::string why =
      status == Status::kSuccess
          ? "the NVIDIA driver shows no GPU"
          : fmt::format("the NVIDIA driver cannot count its GPUs ({})", Explain(status));
  Call("nvmlShutdown");
  throw NoGpus(why);
}

Library::~Library() { Call("nvmlShutdown"); }

std::string Library::Explain(Status status) const {
  const auto explain = reinterpret_cast<const char* (*)(Status)>(dlsym(handle_, "nvmlErrorString"));
  const char* const text = explain == nullptr ? nullptr : explain(status);
  return text == nullptr ? fmt::format("error {}", static_cast<int>(status)) : Printable(text);
}

Answer<Handle> Library::Open(unsigned index) const {
  Handle gpu = nullptr;
  const Status status = Call("nvmlDeviceGetHandleByIndex_v2", index, &gpu);
  return {status, gpu};
}

std::vector<Handle> Library::MigInstances(Handle gpu) const {
  unsigned slots = 0;
  if (Call("nvmlDeviceGetMaxMigDeviceCount", gpu, &slots) != Status::kSuccess) return {};
  std::vector<Handle> instances;
  for (unsigned slot = 0; slot < slots; ++slot) {
    Handle instance = nullptr;
    if (Call("nvmlDeviceGetMigDeviceHandleByIndex", gpu, slot, &instance) == Status::kSuccess) {
      instances.push_back(instance);
    }
  }
  return instances;
}

Answer<std::string> Library::Name(Handle gpu) const {
  return Text("nvmlDeviceGetName", gpu, kTextBytes);
}

Answer<std::string> Library::Uuid(Handle gpu) const {
  return Text("nvmlDeviceGetUUID", gpu, kTextBytes);
}

Answer<std::string> Library::ProcessName(unsigned pid) const {
  return Text("nvmlSystemGetProcessName", pid, 4096);
}

Answer<Memory> Library::ReadMemory(Handle gpu) const {
  MemoryV2 v2;
  Status status = Call("nvmlDeviceGetMemoryInfo_v2", gpu, &v2);
  if (status == Status::kSuccess) return {status, {v2.total, v2.used, v2.reserved}};
  if (status != Status::kFunctionNotFound && status != Status::kArgumentVersionMismatch &&
      status != Status::kNotSupported) {
    return {status};
  }
  MemoryV1 v1 = {};
  status = Call("nvmlDeviceGetMemoryInfo", gpu, &v1);
  if (status != Status::kSuccess) return {status};
  return {status, {v1.total, v1.used}};
}

Answer<unsigned> Library::BusyPercent(Handle gpu) const {
  Utilization rates = {};
  const Status status = Call("nvmlDeviceGetUtilizationRates", gpu, &rates);
  return {status, rates.gpu};
}

Answer<unsigned> Library::PcieKibPerSecond(Handle gpu, unsigned direction) const {
  unsigned rate = 0;
  const Status status = Call("nvmlDeviceGetPcieThroughput", gpu, direction, &rate);
  return {status, rate};
}

bool Library::DrivesDisplay(Handle gpu) const {
  unsigned active = 0;
  return Call("nvmlDeviceGetDisplayActive", gpu, &active) == Status::kSuccess && active == kEnabled;
}

bool Library::InMigMode(Handle gpu) const {
  unsigned current = 0;
  unsigned pending = 0;
  return Call("nvmlDeviceGetMigMode", gpu, &current, &pending) == Status::kSuccess &&
         current == kEnabled;
}

Answer<std::vector<ProcessEntry>> Library::Processes(Handle gpu, std::string_view kind) const {
  std::string function = fmt::format("nvmlDeviceGet{}RunningProcesses", kind);
  std::size_t stride = ProcessEntry::kV1Bytes;
  if (Has(function + "_v3")) {
    function += "_v3";
    // Some drivers lengthened the entry and kept the name. Only their other exports give them away.
    const bool wide =
        Has("nvmlDeviceGetConfComputeMemSizeInfo") && !Has("nvmlDeviceGetRunningProcessDetailList");
    stride = wide ? ProcessEntry::kWideBytes : ProcessEntry::kV2Bytes;
  } else if (Has(function + "_v2")) {
    function += "_v2";
    stride = ProcessEntry::kV2Bytes;
  }

  // Processes may start between two calls, so each try leaves room for more than the last found.
  constexpr unsigned kMostProcesses = 1U << 18;
  for (unsigned room = 32; room <= kMostProcesses;) {
    // For the longest entries, so that a wrong guess at the driver overruns nothing.
    std::vector<char> entries(std::size_t{room} * ProcessEntry::kWideBytes);
    unsigned count = room;
    const Status status = Call(function, gpu, &count, static_cast<void*>(entries.data()));
    if (status == Status::kSuccess && count <= room) {
      std::vector<ProcessEntry> list(count);
      for (std::size_t i = 0; i < count; ++i) {
        std::memcpy(&list[i], &entries[i * stride], sizeof(ProcessEntry));
      }
      return {status, std::move(list)};
    }
    if (status != Status::kSuccess && status != Status::kInsufficientSize) return {status};
    room = 2 * std::clamp(count, room, kMostProcesses);
  }
  return {Status::kInsufficientSize};
}

}  // namespace gradkv::diagnose::nvml
