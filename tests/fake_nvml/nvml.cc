// A fake NVML. It answers from the variable FAKE_NVML, which has a key and a value to a
// line. A key that is repeated gives its values to successive calls, and then keeps the last.
// The value !N fails the call with error N, and a missing key is NOT_SUPPORTED.
//
//   init !9                       count 2                  entry_bytes 32
//   name.4242 python              0.handle !4              0.* !15  (for all of its missing keys)
//   0.name NVIDIA H100            0.uuid GPU-...           0.memory TOTAL RESERVED USED  (bytes)
//   0.utilization 97              0.rx KB  0.tx KB         0.display 1
//   0.compute PID BYTES ...       0.graphics ...           0.mps ...
//   0.mig 1                       0/2.memory ...  (of GPU 0's MIG instance 2)
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#pragma GCC visibility push(default)
#include <nvml.h>
#pragma GCC visibility pop

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "client/diagnose/live/nvml_abi.h"

namespace {

namespace ours = gradkv::diagnose::nvml;

#define SAME_FIELD(Ours, our_field, Theirs, their_field)                            \
  static_assert(offsetof(ours::Ours, our_field) == offsetof(Theirs, their_field) && \
                sizeof(ours::Ours::our_field) == sizeof(Theirs::their_field))

static_assert(sizeof(ours::MemoryV1) == sizeof(nvmlMemory_t));
SAME_FIELD(MemoryV1, total, nvmlMemory_t, total);
SAME_FIELD(MemoryV1, used, nvmlMemory_t, used);
static_assert(sizeof(ours::MemoryV2) == sizeof(nvmlMemory_v2_t));
static_assert(ours::MemoryV2::kVersion == nvmlMemory_v2);
SAME_FIELD(MemoryV2, version, nvmlMemory_v2_t, version);
SAME_FIELD(MemoryV2, total, nvmlMemory_v2_t, total);
SAME_FIELD(MemoryV2, reserved, nvmlMemory_v2_t, reserved);
SAME_FIELD(MemoryV2, used, nvmlMemory_v2_t, used);
static_assert(sizeof(ours::Utilization) == sizeof(nvmlUtilization_t));
SAME_FIELD(Utilization, gpu, nvmlUtilization_t, gpu);
static_assert(ours::ProcessEntry::kV1Bytes == sizeof(nvmlProcessInfo_v1_t));
static_assert(ours::ProcessEntry::kV2Bytes == sizeof(nvmlProcessInfo_v2_t));
static_assert(ours::ProcessEntry::kV2Bytes == sizeof(nvmlProcessInfo_t));
static_assert(ours::ProcessEntry::kWideBytes == sizeof(nvmlProcessDetail_v1_t));
SAME_FIELD(ProcessEntry, pid, nvmlProcessInfo_v1_t, pid);
SAME_FIELD(ProcessEntry, used, nvmlProcessInfo_v1_t, usedGpuMemory);
SAME_FIELD(ProcessEntry, pid, nvmlProcessInfo_t, pid);
SAME_FIELD(ProcessEntry, used, nvmlProcessInfo_t, usedGpuMemory);

constexpr bool Same(ours::Status status, nvmlReturn_t code) {
  return static_cast<int>(status) == code;
}
static_assert(Same(ours::Status::kSuccess, NVML_SUCCESS));
static_assert(Same(ours::Status::kNotSupported, NVML_ERROR_NOT_SUPPORTED));
static_assert(Same(ours::Status::kNoPermission, NVML_ERROR_NO_PERMISSION));
static_assert(Same(ours::Status::kInsufficientSize, NVML_ERROR_INSUFFICIENT_SIZE));
static_assert(Same(ours::Status::kFunctionNotFound, NVML_ERROR_FUNCTION_NOT_FOUND));
static_assert(Same(ours::Status::kOperatingSystem, NVML_ERROR_OPERATING_SYSTEM));
static_assert(Same(ours::Status::kDriverMismatch, NVML_ERROR_LIB_RM_VERSION_MISMATCH));
static_assert(Same(ours::Status::kArgumentVersionMismatch, NVML_ERROR_ARGUMENT_VERSION_MISMATCH));
static_assert(sizeof(ours::Status) == sizeof(nvmlReturn_t));
static_assert(sizeof(ours::Handle) == sizeof(nvmlDevice_t));
static_assert(sizeof(unsigned) == sizeof(nvmlEnableState_t));
static_assert(sizeof(unsigned) == sizeof(nvmlPcieUtilCounter_t));
static_assert(ours::kPcieTx == NVML_PCIE_UTIL_TX_BYTES && ours::kPcieRx == NVML_PCIE_UTIL_RX_BYTES);
static_assert(ours::kEnabled == NVML_FEATURE_ENABLED);
static_assert(ours::kEnabled == NVML_DEVICE_MIG_ENABLE);
static_assert(ours::kTextBytes >= NVML_DEVICE_NAME_V2_BUFFER_SIZE);
static_assert(ours::kTextBytes >= NVML_DEVICE_UUID_V2_BUFFER_SIZE);
static_assert(ours::kNotAvailable == static_cast<unsigned long long>(NVML_VALUE_NOT_AVAILABLE));

std::map<std::string, std::deque<std::string>> scenario;
int users = 0;

// A handle points to its keys' prefix.
nvmlDevice_t HandleOf(const std::string& prefix) {
  static std::set<std::string> prefixes;
  return reinterpret_cast<nvmlDevice_t>(const_cast<std::string*>(&*prefixes.insert(prefix).first));
}

const std::string& PrefixOf(nvmlDevice_t device) {
  return *reinterpret_cast<const std::string*>(device);
}

nvmlReturn_t Next(const std::string& key, std::string& value,
                  nvmlReturn_t if_missing = NVML_ERROR_NOT_SUPPORTED) {
  if (users == 0) return NVML_ERROR_UNINITIALIZED;
  auto found = scenario.find(key);
  if (found == scenario.end()) found = scenario.find(key.substr(0, key.find('.')) + ".*");
  if (found == scenario.end()) return if_missing;
  value = found->second.front();
  if (found->second.size() > 1) found->second.pop_front();
  return value.starts_with('!') ? static_cast<nvmlReturn_t>(std::stoi(value.substr(1)))
                                : NVML_SUCCESS;
}

template <typename... Numbers>
nvmlReturn_t ReadNumbers(const std::string& key, Numbers&... numbers) {
  std::string value;
  if (const nvmlReturn_t result = Next(key, value)) return result;
  std::istringstream words(value);
  (words >> ... >> numbers);
  return NVML_SUCCESS;
}

nvmlReturn_t ReadText(const std::string& key, char* text, unsigned length) {
  std::string value;
  if (const nvmlReturn_t result = Next(key, value, NVML_ERROR_NOT_FOUND)) return result;
  std::snprintf(text, length, "%s", value.c_str());
  return NVML_SUCCESS;
}

nvmlReturn_t List(const std::string& key, unsigned* count, void* entries, std::size_t stride) {
  std::string value;
  if (const nvmlReturn_t result = Next(key, value, NVML_SUCCESS)) return result;
  std::vector<nvmlProcessDetail_v1_t> list;
  std::istringstream words(value);
  for (nvmlProcessDetail_v1_t entry = {0, 0, ~0U, ~0U, 0};
       words >> entry.pid >> entry.usedGpuMemory;) {
    list.push_back(entry);
  }
  const unsigned room = *count;
  *count = list.size();
  if (list.size() > room) return NVML_ERROR_INSUFFICIENT_SIZE;
  for (std::size_t i = 0; i < list.size(); ++i) {
    std::memcpy(static_cast<char*>(entries) + (i * stride), &list[i], stride);
  }
  return NVML_SUCCESS;
}

std::size_t V3Bytes() {
  std::size_t bytes = sizeof(nvmlProcessInfo_t);
  ReadNumbers("entry_bytes", bytes);
  return bytes;
}

}  // namespace

// NOLINTBEGIN(readability-*): the names are NVIDIA's.
nvmlReturn_t nvmlInitWithFlags(unsigned /*flags*/) {
  if (users++ > 0) return NVML_SUCCESS;
  scenario.clear();
  const char* const text = std::getenv("FAKE_NVML");
  std::istringstream lines(text == nullptr ? "" : text);
  for (std::string key, value; lines >> key && std::getline(lines, value);) {
    scenario[key].push_back(value.erase(0, 1));
  }
  std::string unused;
  const nvmlReturn_t result = Next("init", unused, NVML_SUCCESS);
  if (result != NVML_SUCCESS) users = 0;
  return result;
}

nvmlReturn_t nvmlInit_v2() { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown() {
  if (users == 0) return NVML_ERROR_UNINITIALIZED;
  --users;
  return NVML_SUCCESS;
}

const char* nvmlErrorString(nvmlReturn_t result) {
  switch (result) {
    case NVML_ERROR_NOT_SUPPORTED:
      return "Not Supported";
    case NVML_ERROR_NO_PERMISSION:
      return "Insufficient Permissions";
    case NVML_ERROR_DRIVER_NOT_LOADED:
      return "Driver Not Loaded";
    case NVML_ERROR_GPU_IS_LOST:
      return "GPU is lost";
    default:
      return "Unknown Error";
  }
}

nvmlReturn_t nvmlSystemGetProcessName(unsigned pid, char* name, unsigned length) {
  return ReadText("name." + std::to_string(pid), name, length);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) { return ReadNumbers("count", *count); }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  std::string unused;
  const std::string key = std::to_string(index) + ".handle";
  if (scenario.contains(key)) {
    if (const nvmlReturn_t result = Next(key, unused)) return result;
  }
  *device = HandleOf(std::to_string(index));
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  for (const auto& [key, values] : scenario) {
    if (!key.ends_with(".uuid") || values.front() != uuid) continue;
    *device = HandleOf(key.substr(0, key.find('.')));
    return NVML_SUCCESS;
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned* index) {
  *index = std::stoi(PrefixOf(device));
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name, unsigned length) {
  return ReadText(PrefixOf(device) + ".name", name, length);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  return ReadText(PrefixOf(device) + ".uuid", uuid, length);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  unsigned long long reserved = 0;
  const nvmlReturn_t result =
      ReadNumbers(PrefixOf(device) + ".memory", memory->total, reserved, memory->used);
  memory->used += reserved;
  memory->free = memory->total - memory->used;
  return result;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
  if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  const nvmlReturn_t result =
      ReadNumbers(PrefixOf(device) + ".memory", memory->total, memory->reserved, memory->used);
  memory->free = memory->total - memory->reserved - memory->used;
  return result;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* rates) {
  rates->memory = 1;
  return ReadNumbers(PrefixOf(device) + ".utilization", rates->gpu);
}

nvmlReturn_t nvmlDeviceGetPcieThroughput(nvmlDevice_t device, nvmlPcieUtilCounter_t counter,
                                         unsigned* rate) {
  return ReadNumbers(PrefixOf(device) + (counter == NVML_PCIE_UTIL_RX_BYTES ? ".rx" : ".tx"),
                     *rate);
}

nvmlReturn_t nvmlDeviceGetDisplayActive(nvmlDevice_t device, nvmlEnableState_t* active) {
  unsigned state = 0;
  const nvmlReturn_t result = ReadNumbers(PrefixOf(device) + ".display", state);
  *active = static_cast<nvmlEnableState_t>(state);
  return result;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned* current, unsigned* pending) {
  *pending = NVML_DEVICE_MIG_DISABLE;
  return ReadNumbers(PrefixOf(device) + ".mig", *current);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t /*device*/, unsigned* count) {
  *count = 7;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t* instance) {
  const std::string prefix = PrefixOf(device) + "/" + std::to_string(index);
  if (!scenario.contains(prefix + ".memory")) return NVML_ERROR_NOT_FOUND;
  *instance = HandleOf(prefix);
  return NVML_SUCCESS;
}

#define PROCESS_LISTS(Kind, key)                                                              \
  nvmlReturn_t nvmlDeviceGet##Kind##RunningProcesses(nvmlDevice_t device, unsigned* count,    \
                                                     nvmlProcessInfo_v1_t* entries) {         \
    return List(PrefixOf(device) + (key), count, entries, sizeof(*entries));                  \
  }                                                                                           \
  nvmlReturn_t nvmlDeviceGet##Kind##RunningProcesses_v2(nvmlDevice_t device, unsigned* count, \
                                                        nvmlProcessInfo_v2_t* entries) {      \
    return List(PrefixOf(device) + (key), count, entries, sizeof(*entries));                  \
  }                                                                                           \
  nvmlReturn_t nvmlDeviceGet##Kind##RunningProcesses_v3(nvmlDevice_t device, unsigned* count, \
                                                        nvmlProcessInfo_t* entries) {         \
    return List(PrefixOf(device) + (key), count, entries, V3Bytes());                         \
  }

PROCESS_LISTS(Compute, ".compute")
PROCESS_LISTS(Graphics, ".graphics")
PROCESS_LISTS(MPSCompute, ".mps")

// Clients only look for these two, to tell drivers apart.
nvmlReturn_t nvmlDeviceGetConfComputeMemSizeInfo(nvmlDevice_t, nvmlConfComputeMemSizeInfo_t*) {
  return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetRunningProcessDetailList(nvmlDevice_t, nvmlProcessDetailList_t*) {
  return NVML_ERROR_NOT_SUPPORTED;
}
// NOLINTEND(readability-*)
