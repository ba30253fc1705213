#include <algorithm>
#include <filesystem>
#include <mutex>
#include <vector>

#include "common/core/tensor.h"
#include "common/core/text.h"
#include "common/core/thread.h"
#include "common/device/cuda/collectives.h"
#include "common/device/cuda/gpu.h"
#include "common/device/cuda/nccl_abi.h"

namespace gradkv::cuda {
namespace {

// Every call that gradkv makes to it.
struct Nccl {
  Library library;

  GRADKV_SYMBOL(ncclGetVersion);
  GRADKV_SYMBOL(ncclGetErrorString);
  GRADKV_SYMBOL(ncclGetLastError);
  GRADKV_SYMBOL(ncclGetUniqueId);
  GRADKV_SYMBOL(ncclCommInitRankConfig);
  GRADKV_SYMBOL(ncclCommGetAsyncError);
  GRADKV_SYMBOL(ncclCommFinalize);
  GRADKV_SYMBOL(ncclCommDestroy);
  GRADKV_SYMBOL(ncclCommAbort);
  GRADKV_SYMBOL(ncclGroupStart);
  GRADKV_SYMBOL(ncclGroupEnd);
  GRADKV_SYMBOL(ncclReduceScatter);
  GRADKV_SYMBOL(ncclAllGather);
  GRADKV_SYMBOL(ncclAllReduce);
};

// The first copy to be loaded serves the whole process, and PyTorch breaks on any but its own. So
// take the one that is loaded, then the one that pip put beside gradkv, and only then the system's.
void* OpenLibrary() {
  constexpr const char* kName = "libnccl.so.2";
  constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;
  if (const auto path = GetEnv("GRADKV_NCCL")) return dlopen(path->c_str(), kFlags);
  if (void* const loaded = dlopen(kName, kFlags | RTLD_NOLOAD)) return loaded;
  if (Dl_info self = {}; dladdr(reinterpret_cast<void*>(&OpenLibrary), &self) != 0) {
    const auto packages = std::filesystem::path(self.dli_fname).parent_path().parent_path();
    const auto beside = packages / "nvidia/nccl/lib" / kName;
    void* const wheel = packages.is_absolute() ? dlopen(beside.c_str(), kFlags) : nullptr;
    if (wheel != nullptr) return wheel;
  }
  return dlopen(kName, kFlags);
}

Nccl Load() {
  void* const handle = OpenLibrary();
  if (handle == nullptr) {
    throw MakeError(ErrorCode::kUnavailable,
                    "several GPUs need NCCL ({}). Install it, as PyTorch does, or set GRADKV_NCCL "
                    "to its path.",
                    dlerror());
  }
  const Nccl nccl{.library = {handle, "NCCL"}};
  int version = 0;
  nccl.ncclGetVersion(&version);
  // Older ones keep a non-blocking call's state in its thread, which here may exit or turn to
  // another store before the next call. Before 2.24 they also open a context on GPU 0.
  if (version < 22700) {
    throw MakeError(ErrorCode::kUnavailable, "NCCL is version {}.{}. Upgrade it to 2.27 or newer.",
                    version / 10000, version / 100 % 100);
  }
  return nccl;
}

const Nccl& TheNccl() {
  static const Nccl nccl = Load();
  return nccl;
}

bool Failed(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

void Check(ncclResult_t result) {
  if (!Failed(result)) return;
  throw MakeError(result == ncclRemoteError ? ErrorCode::kUnavailable : ErrorCode::kInternal,
                  "NCCL failed: {}. Its last warning was {}. Give each rank a GPU of its own and "
                  "1 GiB of /dev/shm, and run with NCCL_DEBUG=WARN to see more.",
                  TheNccl().ncclGetErrorString(result),
                  Quote(Trim(TheNccl().ncclGetLastError(nullptr))));
}

ncclDataType_t TypeOf(Wire wire) {
  switch (wire) {
    case Wire::kFloat32:
      return ncclFloat32;
    case Wire::kFloat64:
      return ncclFloat64;
    case Wire::kUInt32:
      return ncclUint32;
    case Wire::kUInt64:
      return ncclUint64;
    case Wire::kUInt8:
      break;
  }
  return ncclUint8;
}

CUstream HandleOf(const Stream* stream) { return static_cast<const CudaStream*>(stream)->handle(); }

// Non-blocking, which is the only mode in which an abort is safe. Every call is made with one of
// our contexts current: NCCL puts back the device that it finds, and on a thread with none that
// would open a context on GPU 0.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::span<const std::shared_ptr<Gpu>> gpus, int first, int size)
      : gpus_(gpus.begin(), gpus.end()), first_(first), size_(size), comms_(gpus.size()) {}
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator() override { Abort(); }

  void Connect(const ncclUniqueId& id) {
    ncclConfig_t config = {.blocking = 0};
    InGroup([&](std::size_t i) {
      return nccl_.ncclCommInitRankConfig(&comms_[i], size_, id, RankOf(i), &config);
    });
  }

  bool Ready() override {
    const std::scoped_lock lock(mu_);
    RefuseIfAborted();
    const Context::Scope scope(ContextOf(0));
    bool ready = true;
    for (ncclComm_t comm : comms_) {
      ncclResult_t state = ncclSuccess;
      Check(nccl_.ncclCommGetAsyncError(comm, &state));
      Check(state);
      ready &= state == ncclSuccess;
    }
    if (ready && finishing_) End(nccl_.ncclCommDestroy);
    return ready;
  }

  void ReduceScatter(std::span<const Member> members, std::size_t count, Wire wire) override {
    InGroup([&](std::size_t i) {
      void* const own = Advance(members[i].buffer, RankOf(i) * count * WireSize(wire));
      return nccl_.ncclReduceScatter(members[i].buffer, own, count, TypeOf(wire), ncclSum,
                                     comms_[i], HandleOf(members[i].stream));
    });
  }

  void AllGather(std::span<const Member> members, std::size_t column_bytes) override {
    InGroup([&](std::size_t i) {
      const void* const own = Advance(members[i].buffer, RankOf(i) * column_bytes);
      return nccl_.ncclAllGather(own, members[i].buffer, column_bytes, ncclUint8, comms_[i],
                                 HandleOf(members[i].stream));
    });
  }

  void AllReduce(std::span<const Member> members, std::size_t count, Wire wire) override {
    InGroup([&](std::size_t i) {
      return nccl_.ncclAllReduce(members[i].buffer, members[i].buffer, count * size_, TypeOf(wire),
                                 ncclSum, comms_[i], HandleOf(members[i].stream));
    });
  }

  void Finish() override {
    InGroup([&](std::size_t i) {
      finishing_ = true;
      return nccl_.ncclCommFinalize(comms_[i]);
    });
  }

  void Abort() noexcept override {
    const std::scoped_lock lock(mu_);
    aborted_ = true;
    End(nccl_.ncclCommAbort);
  }

 private:
  int RankOf(std::size_t i) const { return first_ + static_cast<int>(i); }

  const Context& ContextOf(std::size_t i) const {
    return static_cast<const CudaGpu&>(*gpus_[i]).context();
  }

  void RefuseIfAborted() const {
    if (aborted_) throw Error(ErrorCode::kAborted, "NCCL was aborted.");
  }

  // One thread that drives several GPUs must group their calls, or the first waits for the second.
  // Returns the first failure. The group is closed whatever happens.
  template <typename Call>
  ncclResult_t Group(const Call& call) {
    const Context::Scope scope(ContextOf(0));
    ncclResult_t result = nccl_.ncclGroupStart();
    if (Failed(result)) return result;
    for (std::size_t i = 0; i < comms_.size() && !Failed(result); ++i) {
      const Context::Scope own(ContextOf(i));
      result = call(i);
    }
    const ncclResult_t ended = nccl_.ncclGroupEnd();
    return Failed(result) ? result : ended;
  }

  template <typename Call>
  void InGroup(const Call& call) {
    const std::scoped_lock lock(mu_);
    RefuseIfAborted();
    Check(Group(call));
  }

  void End(ncclResult_t (*end)(ncclComm_t)) noexcept {
    if (std::ranges::count(comms_, nullptr) < std::ssize(comms_)) {
      Group([&](std::size_t i) {
        if (comms_[i] != nullptr) end(comms_[i]);
        return ncclSuccess;
      });
    }
    comms_.clear();
  }

  const Nccl& nccl_ = TheNccl();
  const std::vector<std::shared_ptr<Gpu>> gpus_;
  const int first_;
  const int size_;
  std::mutex mu_;  // NCCL allows one thread at a time in a communicator, an abort included.
  std::vector<ncclComm_t> comms_;
  bool finishing_ = false;
  bool aborted_ = false;
};

}  // namespace

void LoadNccl() { TheNccl(); }

std::string NewNcclId() {
  ncclUniqueId id = {};
  CallOnOwnThread([&] { Check(TheNccl().ncclGetUniqueId(&id)); });
  return {id.internal, sizeof(id.internal)};
}

std::unique_ptr<Communicator> ConnectNccl(std::string_view id,
                                          std::span<const std::shared_ptr<Gpu>> gpus, int first,
                                          int size) {
  ncclUniqueId unique = {};
  id.copy(unique.internal, sizeof(unique.internal));
  auto communicator = std::make_unique<NcclCommunicator>(gpus, first, size);
  // Or NCCL's threads would count as the program's, and no deadlock would be reported.
  CallOnOwnThread([&] { communicator->Connect(unique); });
  return communicator;
}

}  // namespace gradkv::cuda
