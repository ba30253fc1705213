// The driver's calls for devices, contexts, memory, streams and events.
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

#include "machine.h"

using gradkv::fake::Card;
using gradkv::fake::ContextStack;
using gradkv::fake::Current;
using gradkv::fake::Holder;
using gradkv::fake::Knob;
using gradkv::fake::Machine;
using gradkv::fake::Queue;
using gradkv::fake::QueueOf;
using gradkv::fake::Range;
using gradkv::fake::Require;
using gradkv::fake::Where;

namespace {

Machine& machine = gradkv::fake::TheMachine();

struct Mark {
  Card* card;
  std::shared_ptr<gradkv::Event> point;
};

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

auto& marks = *new std::set<const void*>;

Mark& MarkOf(CUevent handle, const Card* card, Where where = Where::current()) {
  Require(marks.contains(handle), "the event must exist", where);
  Mark& mark = *reinterpret_cast<Mark*>(handle);
  Require(card == nullptr || mark.card == card, "the event must be this context's", where);
  return mark;
}

std::shared_ptr<gradkv::Event> PointOf(CUevent handle, Where where = Where::current()) {
  const std::scoped_lock lock(machine.mu);
  const Mark& mark = MarkOf(handle, &Current(where), where);
  Require(mark.point != nullptr, "an event must be recorded before it is used", where);
  return mark.point;
}

bool Started() { return machine.started_in == getpid(); }

Card& CardOf(CUdevice device, Where where = Where::current()) {
  Require(Started() && device >= 0 && device < std::ssize(machine.cards), "the device must exist",
          where);
  return machine.cards[device];
}

// One end of a copy.
struct Side {
  Side(CUdeviceptr address, std::size_t bytes) : data(std::bit_cast<std::byte*>(address)) {
    if ((address & Machine::kDeviceBit) != 0) {
      data = static_cast<std::byte*>(gradkv::fake::Translate(data, bytes, nullptr));
      on_device = true;
    } else if (const Range* const range = Holder(machine.pins, address, bytes)) {
      pin = range->uses;
    }
  }

  bool pageable() const { return !on_device && !pin; }

  std::byte* data;
  bool on_device = false;
  std::shared_ptr<void> pin;
};

struct Failure {
  int result;  // Tests also ask about codes that are outside the enum.
  const char* name;
  const char* text;
};

constexpr Failure kFailures[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    {CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {CUDA_ERROR_NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED", "initialization error"},
    {CUDA_ERROR_NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {CUDA_ERROR_NO_BINARY_FOR_GPU, "CUDA_ERROR_NO_BINARY_FOR_GPU", "no kernel image is available"},
    {CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "drivers differ"},
};

CUresult Describe(CUresult result, const char* Failure::* field, const char** text) {
  const auto* const found =
      std::ranges::find(kFailures, static_cast<int>(result), &Failure::result);
  *text = found == std::end(kFailures) ? nullptr : found->*field;
  return *text == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned flags) {
  const std::scoped_lock lock(machine.mu);
  Require(flags == 0, "the flags must be 0");
  if (machine.started_in != 0) return Started() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
  if (const auto error = Knob("FAKE_NVIDIA_INIT_ERROR", 0)) return static_cast<CUresult>(error);
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const auto count = visible != nullptr && *visible == '\0' ? 0 : Knob("FAKE_NVIDIA_GPUS", 4);
  if (count == 0) return CUDA_ERROR_NO_DEVICE;
  Require(count <= 64, "the fake has at most 64 GPUs");
  for (int index = 0; index < count; ++index) machine.cards.emplace_back().index = index;
  machine.capacity = Knob("FAKE_NVIDIA_MEMORY", std::int64_t{16} << 30);
  machine.started_in = getpid();
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char** name) {
  return Describe(result, &Failure::name, name);
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  return Describe(result, &Failure::text, text);
}

CUresult cuDeviceGetCount(int* count) {
  if (!Started()) return CUDA_ERROR_NOT_INITIALIZED;
  *count = static_cast<int>(machine.cards.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = CardOf(ordinal).index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  std::memset(uuid, 0xc0 + CardOf(device).index, sizeof(*uuid));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* address, int bytes, CUdevice device) {
  std::snprintf(address, static_cast<std::size_t>(bytes), "FFFF:%02X:00.0", CardOf(device).index);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const std::scoped_lock lock(machine.mu);
  Card& card = CardOf(device);
  ++card.retained;
  machine.ever_opened |= std::uint64_t{1} << card.index;
  *context = reinterpret_cast<CUcontext>(&card);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  const std::scoped_lock lock(machine.mu);
  Card& card = CardOf(device);
  Require(card.retained-- > 0, "a release needs a retain");
  Require(card.retained > 0 || card.objects == 0, "a context must outlive what was made in it");
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  const std::scoped_lock lock(machine.mu);
  Require(context != nullptr, "the context must exist");
  ContextStack().push_back(reinterpret_cast<Card*>(context));
  Current();
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  Require(!ContextStack().empty(), "a pop needs a push");
  if (context != nullptr) *context = reinterpret_cast<CUcontext>(ContextStack().back());
  ContextStack().pop_back();
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  const std::scoped_lock lock(machine.mu);
  *free = machine.capacity - Current().used;
  *total = machine.capacity;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  constexpr std::size_t kAlignment = 256;
  const std::scoped_lock lock(machine.mu);
  Card& card = Current();
  Require(bytes > 0, "an allocation must not be empty");
  if (bytes > machine.capacity - card.used) return CUDA_ERROR_OUT_OF_MEMORY;
  void* const data = std::aligned_alloc(kAlignment, ((bytes / kAlignment) + 1) * kAlignment);
  if (data == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  std::memset(data, 0xff, bytes);  // NaN, so that reading it too early shows.
  *address = reinterpret_cast<std::uintptr_t>(data) | Machine::kDeviceBit;
  machine.allocations.emplace(*address, Range{&card, bytes});
  card.used += bytes;
  ++card.objects;
  return CUDA_SUCCESS;
}

// It waits for the whole GPU, and so for any collective that is stuck there.
CUresult cuMemFree(CUdeviceptr address) {
  std::unique_lock lock(machine.mu);
  Card& card = Current();
  const auto node = machine.allocations.extract(address);
  Require(node && node.mapped().card == &card, "the memory must be an allocation of this context");
  Drain(card, lock);
  std::free(std::bit_cast<void*>(address ^ Machine::kDeviceBit));
  card.used -= node.mapped().bytes;
  --card.objects;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** data, std::size_t bytes, unsigned flags) {
  constexpr std::size_t kAlignment = 256;
  const std::scoped_lock lock(machine.mu);
  Require(bytes > 0, "an allocation must not be empty");
  *data = std::aligned_alloc(kAlignment, ((bytes / kAlignment) + 1) * kAlignment);
  if (*data == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  std::memset(*data, 0xff, bytes);
  const bool mapped = (flags & CU_MEMHOSTALLOC_DEVICEMAP) != 0;
  machine.pins.emplace(reinterpret_cast<std::uintptr_t>(*data),
                       Range{&Current(), bytes, std::make_shared<char>(), mapped});
  ++Current().objects;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* data) {
  std::unique_lock lock(machine.mu);
  const auto node = machine.pins.extract(reinterpret_cast<std::uintptr_t>(data));
  Require(node && node.mapped().card == &Current(), "the memory must be a pin of this context");
  Drain(Current(), lock);
  std::free(data);
  --Current().objects;
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* data, std::size_t bytes, unsigned flags) {
  const std::scoped_lock lock(machine.mu);
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  Require(flags == CU_MEMHOSTREGISTER_PORTABLE, "a pin must be portable to serve every GPU");
  Require(bytes > 0 && (address | bytes) % getpagesize() == 0, "a pin must be of whole pages");
  Require(Holder(machine.pins, address, bytes) == nullptr, "pins must not overlap");
  machine.pins.emplace(address, Range{&Current(), bytes, std::make_shared<char>()});
  ++Current().objects;
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* data) {
  const std::scoped_lock lock(machine.mu);
  const auto node = machine.pins.extract(reinterpret_cast<std::uintptr_t>(data));
  Require(node && node.mapped().card == &Current(), "the memory must be a pin of this context");
  Require(node.mapped().uses.use_count() == 1, "a pin must outlive the copies that use it");
  --Current().objects;
  return CUDA_SUCCESS;
}

// From pageable memory, the source is read now and arrives later. To it, or with no device on
// either side, the call waits for the stream.
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream handle) {
  std::unique_lock lock(machine.mu);
  Queue& queue = QueueOf(handle, Current());
  if (bytes == 0) return CUDA_SUCCESS;
  Require(to + bytes <= from || from + bytes <= to, "the two sides of a copy must not overlap");
  const Side target(to, bytes);
  const Side source(from, bytes);
  const bool waits = target.pageable() || (!target.on_device && !source.on_device);
  std::vector<std::byte> staged;
  if (source.pageable() && !waits) staged.assign(source.data, source.data + bytes);
  machine.timeline->Add({&queue.stream.queue(), 1}, [=, staged = std::move(staged)] {
    std::memcpy(target.data, staged.empty() ? source.data : staged.data(), bytes);
    return true;
  });
  if (!waits) return CUDA_SUCCESS;
  const std::shared_ptr<gradkv::Event> end = queue.stream.Record();
  lock.unlock();
  end->Synchronize();
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* argument) {
  const std::scoped_lock lock(machine.mu);
  QueueOf(handle, Current()).stream.Call([=] { function(argument); });
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  const std::scoped_lock lock(machine.mu);
  Require(flags == CU_STREAM_NON_BLOCKING, "a stream must not hold up the default stream");
  *handle = reinterpret_cast<CUstream>(&NewQueue(Current()));
  ++Current().objects;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
  const std::scoped_lock lock(machine.mu);
  Require(machine.queues.contains(handle), "only a stream that was created can be destroyed");
  QueueOf(handle, Current()).destroyed = true;
  --Current().objects;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  const std::scoped_lock lock(machine.mu);
  Queue& queue = QueueOf(handle, Current());
  const Mark& mark = MarkOf(event, nullptr);
  Require(flags == CU_EVENT_WAIT_DEFAULT, "other flags are for graph capture");
  Require(mark.point != nullptr, "an event must be recorded before it is used");
  if (Knob("FAKE_NVIDIA_IGNORE_WAITS", 0) == 0) queue.stream.Wait(*mark.point);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  const std::scoped_lock lock(machine.mu);
  *event = reinterpret_cast<CUevent>(new Mark{&Current(), nullptr});
  marks.insert(*event);
  ++Current().objects;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  const std::scoped_lock lock(machine.mu);
  const Mark* const mark = &MarkOf(event, &Current());
  marks.erase(event);
  delete mark;
  --Current().objects;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  const std::scoped_lock lock(machine.mu);
  MarkOf(event, &Current()).point = QueueOf(handle, Current()).stream.Record();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  Require(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, "another thread may be capturing");
  return PointOf(event)->Done() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  PointOf(event)->Synchronize();
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
