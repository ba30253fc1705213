// The GPUs behind the fake libcuda.so.1 and libnccl.so.2. Work runs on the emulated devices'
// timeline, so it is deferred and reordered. A call that breaks one of NVIDIA's rules aborts the
// process with a message, since the real libraries might as well hang or corrupt memory.
//
//   FAKE_NVIDIA_GPUS=4            how many there are
//   FAKE_NVIDIA_MEMORY=BYTES      of each, 16 GiB by default
//   FAKE_NVIDIA_INIT_ERROR=N      cuInit returns it
//   FAKE_NVIDIA_LOAD_ERROR=N      cuModuleLoadData returns it
//   FAKE_NVIDIA_NCCL_VERSION=N    as in 22809
//   FAKE_NVIDIA_IGNORE_WAITS=1    cuStreamWaitEvent does nothing
//   FAKE_NVIDIA_MUTE_RANK=N       what this NCCL rank sends in a reduce-scatter arrives as zeros
//   FAKE_NVIDIA_DEAF_RANK=N       what it receives in an all-gather arrives as zeros
//   FAKE_NVIDIA_SPARED=2          the next two spare so many collectives: a store's self-check
//   FAKE_NVIDIA_SWAP_RANK=N       this NCCL rank swaps a reduce-scatter with the next all-gather
//   FAKE_NVIDIA_SIGNAL=N          raised just before a collective would be queued
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop
#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <source_location>
#include <thread>
#include <vector>

#include "census.h"
#include "common/device/emulated/stream.h"

#define GRADKV_FAKE_API __attribute__((visibility("default")))

namespace gradkv::fake {

using Where = std::source_location;

GRADKV_FAKE_API void Require(bool kept, const char* rule, Where where = Where::current());
GRADKV_FAKE_API std::int64_t Knob(const char* name, std::int64_t otherwise);

struct Queue;

// A GPU, and its primary context.
struct Card {
  int index = 0;
  int retained = 0;
  std::size_t objects = 0;
  std::size_t used = 0;
  std::map<std::thread::id, Queue*> default_streams;  // Per thread. No thread's is the legacy one.
};

// A stream. One that was destroyed stays, since a wait for its GPU includes what it held.
struct Queue {
  Card* card;
  emulated::EmulatedStream stream;
  bool destroyed = false;
  bool lent_to_nccl = false;  // A non-blocking call has yet to report that it queued its kernel.
};

struct Range {
  Card* card;
  std::size_t bytes;
  std::shared_ptr<void> uses = nullptr;  // Each queued copy of pinned memory holds a share.
  bool mapped = false;                   // Pinned memory that kernels may use.
};

using Ranges = std::map<std::uintptr_t, Range>;

// Hold `mu` for all of it, but never while waiting for work.
struct Machine {
  // Device addresses have this bit set, so the host faults on them.
  static constexpr std::uintptr_t kDeviceBit = std::uintptr_t{1} << 62U;

  std::mutex mu;
  pid_t started_in = 0;
  std::vector<Card> cards;
  std::size_t capacity = 0;
  std::shared_ptr<emulated::Timeline> timeline = std::make_shared<emulated::Timeline>();
  std::map<const void*, std::unique_ptr<Queue>> queues;
  Ranges allocations;
  Ranges pins;
  std::uint64_t ever_opened = 0;
  std::size_t collectives = 0;
};

GRADKV_FAKE_API Machine& TheMachine();

// This thread's stack of contexts, and its top.
std::vector<Card*>& ContextStack();
GRADKV_FAKE_API Card& Current(Where where = Where::current());

Queue& NewQueue(Card& card);

// A stream of `card` that is free to use.
GRADKV_FAKE_API Queue& QueueOf(CUstream handle, Card& card, Where where = Where::current());

// The range that holds all of these bytes, or null if none holds any.
Range* Holder(Ranges& ranges, std::uintptr_t address, std::size_t bytes,
              Where where = Where::current());

// Where the host keeps some device memory, which must be `card`'s unless that is null. Mapped host
// memory counts as every GPU's.
GRADKV_FAKE_API void* Translate(const void* address, std::size_t bytes, const Card* card,
                                Where where = Where::current());

// Waits for all that is queued on the GPU, with the lock let go meanwhile.
void Drain(const Card& card, std::unique_lock<std::mutex>& lock);

}  // namespace gradkv::fake
