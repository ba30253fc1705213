#include "machine.h"

#include <unistd.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace gradkv::fake {

void Require(bool kept, const char* rule, Where where) {
  if (kept) return;
  std::fprintf(stderr, "fake NVIDIA: broken rule: %s\n  in %s\n", rule, where.function_name());
  std::abort();
}

std::int64_t Knob(const char* name, std::int64_t otherwise) {
  const char* const value = std::getenv(name);
  return value == nullptr ? otherwise : std::strtoll(value, nullptr, 10);
}

Machine& TheMachine() {
  static auto* const machine = new Machine;  // Static objects may free GPU memory at exit.
  return *machine;
}

std::vector<Card*>& ContextStack() {
  thread_local std::vector<Card*> stack;
  return stack;
}

Card& Current(Where where) {
  Require(TheMachine().started_in == getpid(), "cuInit comes first, and not before a fork", where);
  Require(!ContextStack().empty(), "a context must be current", where);
  Require(ContextStack().back()->retained > 0, "the current context must be retained", where);
  return *ContextStack().back();
}

Queue& NewQueue(Card& card) {
  Machine& machine = TheMachine();
  auto queue = std::make_unique<Queue>(&card, emulated::EmulatedStream(machine.timeline));
  const void* const handle = queue.get();
  return *machine.queues.emplace(handle, std::move(queue)).first->second;
}

Queue& QueueOf(CUstream handle, Card& card, Where where) {
  const void* key = handle;
  const bool per_thread = handle == CU_STREAM_PER_THREAD;
  if (per_thread || handle == nullptr || handle == CU_STREAM_LEGACY) {
    Queue*& own = card.default_streams[per_thread ? std::this_thread::get_id() : std::thread::id()];
    if (own == nullptr) own = &NewQueue(card);
    key = own;
  }
  const auto found = TheMachine().queues.find(key);
  Require(found != TheMachine().queues.end() && !found->second->destroyed, "the stream must exist",
          where);
  Queue& queue = *found->second;
  Require(queue.card == &card, "the stream must be this context's", where);
  Require(!queue.lent_to_nccl, "a stream is NCCL's until its last call reports success", where);
  return queue;
}

Range* Holder(Ranges& ranges, std::uintptr_t address, std::size_t bytes, Where where) {
  const auto after = ranges.lower_bound(address + bytes);
  if (after == ranges.begin()) return nullptr;
  auto& [begin, range] = *std::prev(after);
  if (begin + range.bytes <= address) return nullptr;
  Require(begin <= address && address + bytes <= begin + range.bytes,
          "memory must not cross the edge of an allocation or a pin", where);
  return &range;
}

void* Translate(const void* address, std::size_t bytes, const Card* card, Where where) {
  const auto bits = reinterpret_cast<std::uintptr_t>(address);
  if (const Range* const pin = Holder(TheMachine().pins, bits, bytes, where); pin && pin->mapped) {
    return const_cast<void*>(address);
  }
  const Range* const range = Holder(TheMachine().allocations, bits, bytes, where);
  Require(range != nullptr, "this must be device memory that is allocated", where);
  Require(card == nullptr || range->card == card, "the memory must be this GPU's", where);
  return std::bit_cast<void*>(bits ^ Machine::kDeviceBit);
}

void Drain(const Card& card, std::unique_lock<std::mutex>& lock) {
  std::vector<std::shared_ptr<Event>> ends;
  for (const auto& [handle, queue] : TheMachine().queues) {
    if (queue->card == &card) ends.push_back(queue->stream.Record());
  }
  lock.unlock();
  for (const std::shared_ptr<Event>& end : ends) end->Synchronize();
  lock.lock();
}

extern "C" GRADKV_FAKE_API void FakeNvidiaCensus(Census* census) {
  Machine& machine = TheMachine();
  const std::scoped_lock lock(machine.mu);
  *census = {.ever_opened = machine.ever_opened, .collectives = machine.collectives};
  for (const Card& card : machine.cards) {
    census->contexts += card.retained > 0 ? 1 : 0;
    census->objects += card.objects;
    census->device_bytes += card.used;
  }
  for (const auto& [address, pin] : machine.pins) census->pinned_bytes += pin.bytes;
}

}  // namespace gradkv::fake
