#include "common/device/emulated/ring.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "common/core/error.h"
#include "common/core/tensor.h"
#include "common/device/emulated/meter.h"
#include "common/device/emulated/stream.h"

namespace gradkv::emulated {
namespace {

constexpr std::size_t kWindowBytes = std::size_t{512} << 10;

struct Signature {
  bool reduces = false;
  Wire wire = Wire::kUInt8;
  std::size_t count = 0;

  bool operator==(const Signature&) const = default;

  std::string Describe() const {
    return fmt::format("{} of {} elements of {} bytes",
                       reduces ? "a reduce-scatter" : "an all-gather", count, WireSize(wire));
  }
};

// A collective moves in *steps*. In each, every rank fills a window and then reads everyone's. The
// two windows are used in turn, so a rank may fill the next while a slower one reads the last.
struct Seat {
  struct Window {
    Signature signature;
    alignas(64) std::array<std::byte, kWindowBytes> data;
  };

  std::atomic<bool> joined;
  std::atomic<std::uint64_t> filled;
  std::array<Window, 2> windows;
};

struct Collective {
  Signature signature;
  std::vector<void*> buffers;
  std::size_t done = 0;  // Elements of each column.
  bool filled = false;
};

class Ring {
 public:
  Ring(std::string_view id, int first, int members, int size)
      : first_(first), members_(members), size_(size) {
    const int fd = open(std::string(id).c_str(), O_RDWR | O_CLOEXEC);
    if (fd < 0) throw SystemError("join the emulated devices of rank 0");
    void* const memory =
        ftruncate(fd, static_cast<off_t>(size_ * sizeof(Seat))) != 0
            ? MAP_FAILED
            : mmap(nullptr, size_ * sizeof(Seat), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (memory == MAP_FAILED) throw SystemError("map the emulated devices' ring");
    seats_ = static_cast<Seat*>(memory);
    for (int i = 0; i < members_; ++i) seats_[first_ + i].joined = true;
  }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() { munmap(seats_, size_ * sizeof(Seat)); }

  int members() const { return members_; }

  bool Ready() {
    const std::scoped_lock lock(mu_);
    if (failure_) throw Error(ErrorCode::kInternal, *failure_);
    return std::all_of(seats_, seats_ + size_, [](const Seat& seat) { return seat.joined.load(); });
  }

  void Fail(std::string cause) {
    const std::scoped_lock lock(mu_);
    if (!failure_) failure_ = std::move(cause);
    aborted_ = true;
  }

  // False while it waits for other processes.
  bool Attempt(Collective& c) {
    const std::size_t width = WireSize(c.signature.wire);
    const std::size_t most = kWindowBytes / width / (c.signature.reduces ? size_ : 1);
    while (!aborted_ && c.done < c.signature.count) {
      const std::size_t count = std::min(most, c.signature.count - c.done);
      if (!std::exchange(c.filled, true)) Fill(c, count);
      for (int rank = 0; rank < size_; ++rank) {
        if (seats_[rank].filled < step_) return false;
      }
      if (Match(c.signature)) Read(c, count);
      c.done += count;
      c.filled = false;
    }
    return true;
  }

 private:
  Seat::Window& WindowOf(int rank) const { return seats_[rank].windows[step_ % 2]; }

  static std::byte* Column(const Collective& c, int member, int column) {
    return Advance(c.buffers[member],
                   ((column * c.signature.count) + c.done) * WireSize(c.signature.wire));
  }

  void Fill(const Collective& c, std::size_t count) {
    ++step_;
    const std::size_t bytes = count * WireSize(c.signature.wire);
    for (int member = 0; member < members_; ++member) {
      const int rank = first_ + member;
      Seat::Window& window = WindowOf(rank);
      window.signature = c.signature;
      for (int column = 0; c.signature.reduces && column < size_; ++column) {
        std::memcpy(window.data.data() + (column * bytes), Column(c, member, column), bytes);
      }
      if (!c.signature.reduces) std::memcpy(window.data.data(), Column(c, member, rank), bytes);
      seats_[rank].filled = step_;
    }
  }

  bool Match(const Signature& mine) {
    for (int rank = 0; rank < size_; ++rank) {
      if (WindowOf(rank).signature == mine) continue;
      Fail(fmt::format("NCCL would hang here: device {} is in {} while device {} is in {}.", first_,
                       mine.Describe(), rank, WindowOf(rank).signature.Describe()));
      return false;
    }
    return true;
  }

  void Read(const Collective& c, std::size_t count) const {
    for (int member = 0; member < members_; ++member) {
      const int rank = first_ + member;
      if (c.signature.reduces) {
        Sum(c.signature.wire, Column(c, member, rank), rank, count);
        continue;
      }
      for (int column = 0; column < size_; ++column) {
        std::memcpy(Column(c, member, column), WindowOf(column).data.data(), count);
      }
    }
  }

  void Sum(Wire wire, void* to, int column, std::size_t count) const {
    switch (wire) {
      case Wire::kFloat32:
        return Sum(static_cast<float*>(to), column, count);
      case Wire::kFloat64:
        return Sum(static_cast<double*>(to), column, count);
      case Wire::kUInt8:
        return Sum(static_cast<std::uint8_t*>(to), column, count);
      case Wire::kUInt32:
        return Sum(static_cast<std::uint32_t*>(to), column, count);
      case Wire::kUInt64:
        return Sum(static_cast<std::uint64_t*>(to), column, count);
    }
  }

  // A column's sum starts at its owner's neighbour, and goes round to end with the owner.
  template <typename T>
  void Sum(T* to, int column, std::size_t count) const {
    for (int hop = 1; hop <= size_; ++hop) {
      const T* const from =
          reinterpret_cast<const T*>(WindowOf((column + hop) % size_).data.data()) +
          (column * count);
      for (std::size_t i = 0; i < count; ++i) {
        to[i] = hop == 1 ? from[i] : static_cast<T>(to[i] + from[i]);
      }
    }
  }

  const int first_;
  const int members_;
  const int size_;
  Seat* seats_ = nullptr;
  std::uint64_t step_ = 0;
  std::atomic<bool> aborted_ = false;
  std::mutex mu_;
  std::optional<std::string> failure_;
};

class RingCommunicator final : public Communicator {
 public:
  RingCommunicator(std::shared_ptr<Timeline> timeline, std::shared_ptr<Ring> ring)
      : timeline_(std::move(timeline)), ring_(std::move(ring)) {}
  ~RingCommunicator() override { Abort(); }

  bool Ready() override { return ring_->Ready(); }

  void ReduceScatter(std::span<const Member> members, std::size_t count, Wire wire) override {
    ++Meter::Get().collectives;
    Add(members, {true, wire, count});
  }

  void AllGather(std::span<const Member> members, std::size_t column_bytes) override {
    ++Meter::Get().collectives;
    Add(members, {false, Wire::kUInt8, column_bytes});
  }

  void AllReduce(std::span<const Member> members, std::size_t count, Wire wire) override {
    ReduceScatter(members, count, wire);
    Add(members, {false, Wire::kUInt8, count * WireSize(wire)});
  }

  void Finish() override { finished_ = true; }
  void Abort() noexcept override { ring_->Fail("the communicator was aborted."); }

 private:
  void Add(std::span<const Member> members, Signature signature) {
    if (!Ready() || finished_ || std::ssize(members) != ring_->members()) {
      throw Error(ErrorCode::kInternal,
                  "NCCL would hang here: a collective needs a communicator that is ready, and a "
                  "part from each of its devices.");
    }
    Collective collective{.signature = signature, .buffers = {}};
    std::vector<std::shared_ptr<Timeline::Queue>> queues = {order_};
    for (const Member& member : members) {
      collective.buffers.push_back(member.buffer);
      queues.push_back(static_cast<EmulatedStream*>(member.stream)->queue());
    }
    timeline_->Add(queues,
                   [ring = ring_, collective]() mutable { return ring->Attempt(collective); });
  }

  const std::shared_ptr<Timeline> timeline_;
  const std::shared_ptr<Ring> ring_;
  const std::shared_ptr<Timeline::Queue> order_ = std::make_shared<Timeline::Queue>();
  bool finished_ = false;
};

}  // namespace

RingFile::RingFile() : fd_(memfd_create("gradkv-emulated", MFD_CLOEXEC)) {
  if (fd_ < 0) throw SystemError("make the emulated devices' ring");
}

RingFile::~RingFile() { close(fd_); }

std::string RingFile::id() const { return fmt::format("/proc/{}/fd/{}", getpid(), fd_); }

std::unique_ptr<Communicator> JoinRing(std::shared_ptr<Timeline> timeline, std::string_view id,
                                       int first, int members, int size) {
  return std::make_unique<RingCommunicator>(std::move(timeline),
                                            std::make_shared<Ring>(id, first, members, size));
}

}  // namespace gradkv::emulated
