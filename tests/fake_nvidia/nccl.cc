// NCCL's calls, over the emulated devices' ring.
#include <fcntl.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <set>
#include <string>
#include <utility>

#include "common/device/emulated/ring.h"
#include "gradkv/error.h"
#include "machine.h"

namespace gradkv::fake {
namespace {

constexpr int kPollsInProgress = 2;

// The communicators that one thread made in one group. The ring takes their calls together.
struct Clique {
  std::unique_ptr<Communicator> ring;
  std::string members_file;  // A file in which every rank writes its host and GPU.
  int ranks = 0;
  std::size_t members = 0;
  bool connected = false;
  ncclResult_t failure = ncclSuccess;
  std::atomic<std::thread::id> user;
  std::int64_t collectives = 0;
  std::size_t swapped_count = 0;
  Wire swapped_wire = Wire::kUInt8;
};

void Idle(const std::stop_token& stop) {
  std::mutex mu;
  std::unique_lock lock(mu);
  std::condition_variable_any().wait(lock, stop, [] { return false; });
}

struct Comm {
  Card* card;
  int rank;
  bool blocking;
  std::shared_ptr<Clique> clique = nullptr;
  int polls_left = 0;
  bool in_progress = false;
  bool finalized = false;
  Queue* borrowed = nullptr;
  std::jthread proxy = std::jthread(Idle);  // NCCL's have no name of their own either.
};

enum class Kind : std::uint8_t {
  kInit,
  kReduceScatter,
  kAllGather,
  kAllReduce,
  kFinalize,
  kDestroy,
  kAbort
};

struct Call {
  Kind kind;
  Comm* comm;
  std::size_t count = 0;  // Of ranks, for kInit.
  Wire wire = Wire::kUInt8;
  void* buffer = nullptr;
  Queue* queue = nullptr;
  std::string id = {};
};

// Both are under the machine's lock.
auto& comms = *new std::set<Comm*>;
auto& files = *new std::list<emulated::RingFile>;

std::array<char, 512> last_warning = {};

thread_local int depth = 0;
thread_local std::vector<Call> grouped;

ncclResult_t Warn(ncclResult_t result, const char* text) {
  std::snprintf(last_warning.data(), last_warning.size(), "%s", text);
  return result;
}

// The calling thread keeps the clique until its group ends.
Comm& Enter(ncclComm_t handle, Where where = Where::current()) {
  const std::scoped_lock lock(TheMachine().mu);
  Current(where);  // Without one, NCCL's runtime calls would open a context on GPU 0.
  auto* const comm = reinterpret_cast<Comm*>(handle);
  Require(comms.contains(comm) && comm->clique, "the communicator must exist", where);
  const std::thread::id before = comm->clique->user.exchange(std::this_thread::get_id());
  Require(before == std::thread::id() || before == std::this_thread::get_id(),
          "one thread at a time may use a communicator", where);
  return *comm;
}

Comm& EnterReady(ncclComm_t handle, Where where = Where::current()) {
  Comm& comm = Enter(handle, where);
  Require(!comm.in_progress, "the communicator's last call must have reported success", where);
  Require(comm.clique->failure == ncclSuccess, "after a failure, only an abort may follow", where);
  return comm;
}

void GiveBackStream(Comm& comm) {
  const std::scoped_lock lock(TheMachine().mu);
  if (comm.borrowed != nullptr) std::exchange(comm.borrowed, nullptr)->lent_to_nccl = false;
}

using Seat = std::array<char, 128>;

void AddMember(const std::string& members_file, const Comm& comm) {
  const char* const host = std::getenv("NCCL_HOSTID");
  Seat seat = {};
  std::snprintf(seat.data(), seat.size(), "%d %s", comm.card->index, host == nullptr ? "" : host);
  const int fd = open(members_file.c_str(), O_WRONLY | O_CLOEXEC);
  Require(pwrite(fd, seat.data(), seat.size(), comm.rank * std::ssize(seat)) == std::ssize(seat),
          "the id must come from ncclGetUniqueId, in a process that still lives");
  close(fd);
}

bool RanksShareAGpu(const Clique& clique) {
  std::set<Seat> seats;
  const int fd = open(clique.members_file.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return false;  // Rank 0 has gone.
  for (Seat seat = {}; read(fd, seat.data(), seat.size()) > 0;) seats.insert(seat);
  close(fd);
  return std::ssize(seats) < clique.ranks;
}

ncclResult_t Poll(Comm& comm) {
  Clique& clique = *comm.clique;
  if (clique.failure != ncclSuccess) return clique.failure;
  try {
    if (!clique.ring->Ready() || comm.polls_left-- > 0) return ncclInProgress;
  } catch (const Error& error) {
    return clique.failure = Warn(ncclInvalidUsage, error.what());
  }
  if (!std::exchange(clique.connected, true) && RanksShareAGpu(clique)) {
    return clique.failure = Warn(ncclInvalidUsage, "Duplicate GPU detected");
  }
  comm.polls_left = 0;
  comm.in_progress = false;
  GiveBackStream(comm);
  return ncclSuccess;
}

void Connect(const std::vector<Call>& calls) {
  const std::string& id = calls[0].id;
  thread_local std::set<std::string> joined;
  Require(joined.insert(id).second, "one thread must start all its ranks in one group");
  const auto clique = std::make_shared<Clique>();
  clique->members_file = id.substr(id.find(' ') + 1);
  clique->ranks = static_cast<int>(calls[0].count);
  clique->members = calls.size();
  for (const Call& call : calls) {
    AddMember(clique->members_file, *call.comm);
    call.comm->clique = clique;
  }
  clique->ring =
      emulated::JoinRing(TheMachine().timeline, id.substr(0, id.find(' ')), calls[0].comm->rank,
                         static_cast<int>(calls.size()), clique->ranks);
}

// Zeroes the other ranks' columns in the buffer of the rank that `knob` names.
void LosePeerCopies(const std::vector<Call>& calls, const char* knob) {
  for (const Call& call : calls) {
    if (Knob(knob, -1) != call.comm->rank) continue;
    const auto zero = [buffer = static_cast<std::byte*>(call.buffer), own = call.comm->rank,
                       ranks = call.comm->clique->ranks, bytes = call.count * WireSize(call.wire)] {
      for (int rank = 0; rank < ranks; ++rank) {
        if (rank != own) std::memset(buffer + (rank * bytes), 0, bytes);
      }
      return true;
    };
    TheMachine().timeline->Add({&call.queue->stream.queue(), 1}, zero);
  }
}

void QueueCollective(const std::vector<Call>& calls) {
  const Call& first = calls[0];
  Clique& clique = *first.comm->clique;
  const bool spared = clique.collectives++ < Knob("FAKE_NVIDIA_SPARED", 2);
  const auto signal = static_cast<int>(Knob("FAKE_NVIDIA_SIGNAL", 0));
  if (signal != 0 && !spared) std::raise(signal);
  const std::scoped_lock lock(TheMachine().mu);
  ++TheMachine().collectives;
  std::vector<Communicator::Member> members;
  for (const Call& call : calls) {
    members.push_back({&call.queue->stream, call.buffer});
    call.queue->lent_to_nccl = true;
    call.comm->borrowed = call.queue;
  }
  if (first.kind == Kind::kAllReduce)
    return clique.ring->AllReduce(members, first.count, first.wire);
  const bool reduces = first.kind == Kind::kReduceScatter;
  const bool swaps = !spared && Knob("FAKE_NVIDIA_SWAP_RANK", -1) == first.comm->rank;
  if (reduces) LosePeerCopies(calls, "FAKE_NVIDIA_MUTE_RANK");
  if (reduces && !swaps) return clique.ring->ReduceScatter(members, first.count, first.wire);
  if (reduces) {
    clique.swapped_count = first.count;
    clique.swapped_wire = first.wire;
  } else if (clique.swapped_count > 0) {
    return clique.ring->ReduceScatter(members, std::exchange(clique.swapped_count, 0),
                                      clique.swapped_wire);
  }
  clique.ring->AllGather(members, first.count * WireSize(first.wire));
  LosePeerCopies(calls, "FAKE_NVIDIA_DEAF_RANK");
}

// Both ends wait for the communicator's kernels, which an abort has told to stop.
void End(const std::vector<Call>& calls) {
  calls[0].comm->clique->ring->Abort();
  TheMachine().timeline->Run();
  for (const Call& call : calls) {
    GiveBackStream(*call.comm);
    const std::scoped_lock lock(TheMachine().mu);
    --call.comm->card->objects;
    comms.erase(call.comm);
    delete call.comm;
  }
}

ncclResult_t Launch(std::vector<Call> calls) {
  if (calls.empty()) return ncclSuccess;
  std::ranges::sort(calls, {}, [](const Call& call) { return call.comm->rank; });
  const Call& first = calls[0];
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const Call& call = calls[i];
    Require(call.kind == first.kind && call.count == first.count && call.wire == first.wire,
            "every rank must make the same call");
    Require(call.id == first.id && call.comm->clique == first.comm->clique &&
                call.comm->rank == first.comm->rank + static_cast<int>(i),
            "the fake takes groups of one call for each of some consecutive ranks");
  }
  if (first.kind == Kind::kInit) Connect(calls);
  const std::shared_ptr<Clique> clique = first.comm->clique;
  Require(calls.size() == clique->members, "one thread must call for all its GPUs in one group");
  if (first.kind == Kind::kDestroy || first.kind == Kind::kAbort) {
    End(calls);
    return ncclSuccess;
  }
  ncclResult_t result = ncclInProgress;
  try {
    if (first.queue != nullptr) QueueCollective(calls);
    for (const Call& call : calls) {
      call.comm->in_progress = true;
      call.comm->polls_left = kPollsInProgress;
      if (!call.comm->blocking) continue;
      while ((result = Poll(*call.comm)) == ncclInProgress) std::this_thread::yield();
    }
  } catch (const Error& error) {
    result = clique->failure = Warn(ncclInvalidUsage, error.what());
  }
  clique->user = std::thread::id();
  return result;
}

ncclResult_t Add(Call call) {
  grouped.push_back(std::move(call));
  return depth > 0 ? ncclSuccess : Launch(std::exchange(grouped, {}));
}

Wire WireOf(ncclDataType_t type) {
  if (type == ncclFloat32) return Wire::kFloat32;
  if (type == ncclFloat64) return Wire::kFloat64;
  if (type == ncclUint32) return Wire::kUInt32;
  if (type == ncclUint64) return Wire::kUInt64;
  Require(type == ncclUint8, "the fake has only the types that gradkv uses");
  return Wire::kUInt8;
}

ncclResult_t AddCollective(Kind kind, const void* all, const void* own, std::size_t count,
                           ncclDataType_t type, ncclComm_t handle, cudaStream_t stream) {
  Comm& comm = EnterReady(handle);
  Require(!comm.finalized, "no collective may follow ncclCommFinalize");
  const bool whole = kind == Kind::kAllReduce;
  Require(!whole || count % comm.clique->ranks == 0, "the fake takes equal columns");
  if (whole) count /= comm.clique->ranks;
  Call call{kind, &comm, count, WireOf(type)};
  const std::size_t column = count * WireSize(call.wire);
  Require(own == static_cast<const std::byte*>(all) + (whole ? 0 : comm.rank * column),
          "in place, a rank's own part must be at its rank's offset");
  {
    const std::scoped_lock lock(TheMachine().mu);
    call.buffer = Translate(all, comm.clique->ranks * column, comm.card);
    call.queue = &QueueOf(stream, *comm.card);
  }
  return Add(std::move(call));
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

GRADKV_FAKE_API ncclResult_t ncclGetVersion(int* version) {
  *version = static_cast<int>(Knob("FAKE_NVIDIA_NCCL_VERSION", NCCL_VERSION(2, 28, 9)));
  return ncclSuccess;
}

GRADKV_FAKE_API const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "unknown result code";
}

GRADKV_FAKE_API const char* ncclGetLastError(ncclComm_t /*unused*/) { return last_warning.data(); }

GRADKV_FAKE_API ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::scoped_lock lock(TheMachine().mu);
  const std::string ring = files.emplace_back().id();
  *id = {};
  (ring + ' ' + files.emplace_back().id()).copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}

GRADKV_FAKE_API ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id,
                                                    int rank, ncclConfig_t* config) {
  Require(rank >= 0 && rank < ranks, "the rank must be below the number of ranks");
  // As NCCL does, it takes a config of any earlier release.
  const ncclConfig_t unset = NCCL_CONFIG_INITIALIZER;
  Require(config != nullptr && config->magic == unset.magic && config->size <= unset.size &&
              config->size >= offsetof(ncclConfig_t, splitShare) &&
              config->version >= NCCL_VERSION(2, 17, 0),
          "the config must start as NCCL_CONFIG_INITIALIZER does");
  Require(config->cgaClusterSize == unset.cgaClusterSize && config->minCTAs == unset.minCTAs &&
              config->maxCTAs == unset.maxCTAs && config->netName == unset.netName,
          "the config must set nothing but `blocking`");
  Comm* comm = nullptr;
  {
    const std::scoped_lock lock(TheMachine().mu);
    comm = new Comm{&Current(), rank, Knob("NCCL_COMM_BLOCKING", config->blocking) != 0};
    comms.insert(comm);
    ++comm->card->objects;
  }
  *handle = reinterpret_cast<ncclComm_t>(comm);
  return Add({.kind = Kind::kInit,
              .comm = comm,
              .count = static_cast<std::size_t>(ranks),
              .id = id.internal});
}

GRADKV_FAKE_API ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  Comm& comm = Enter(handle);
  *state = Poll(comm);
  comm.clique->user = std::thread::id();
  return ncclSuccess;
}

GRADKV_FAKE_API ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  Comm& comm = EnterReady(handle);
  Require(!std::exchange(comm.finalized, true), "a communicator is finalized once");
  return Add({Kind::kFinalize, &comm});
}

GRADKV_FAKE_API ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  Comm& comm = EnterReady(handle);
  Require(comm.finalized, "ncclCommFinalize must come first, or this call may block");
  return Add({Kind::kDestroy, &comm});
}

GRADKV_FAKE_API ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return Add({Kind::kAbort, &Enter(handle)});
}

GRADKV_FAKE_API ncclResult_t ncclGroupStart() {
  ++depth;
  return ncclSuccess;
}

GRADKV_FAKE_API ncclResult_t ncclGroupEnd() {
  Require(depth > 0, "a group must have been started");
  {
    const std::scoped_lock lock(TheMachine().mu);
    Current();
  }
  return --depth > 0 ? ncclSuccess : Launch(std::exchange(grouped, {}));
}

GRADKV_FAKE_API ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count,
                                               ncclDataType_t type, ncclRedOp_t operation,
                                               ncclComm_t handle, cudaStream_t stream) {
  Require(operation == ncclSum, "the fake only sums");
  return AddCollective(Kind::kReduceScatter, from, to, count, type, handle, stream);
}

GRADKV_FAKE_API ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count,
                                           ncclDataType_t type, ncclComm_t handle,
                                           cudaStream_t stream) {
  return AddCollective(Kind::kAllGather, to, from, count, type, handle, stream);
}

GRADKV_FAKE_API ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count,
                                           ncclDataType_t type, ncclRedOp_t operation,
                                           ncclComm_t handle, cudaStream_t stream) {
  Require(operation == ncclSum, "the fake only sums");
  return AddCollective(Kind::kAllReduce, from, to, count, type, handle, stream);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace gradkv::fake
