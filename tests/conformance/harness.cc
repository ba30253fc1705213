#include "harness.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <memory>
#include <new>
#include <stdexcept>
#include <thread>

#include "common/core/thread.h"
#include "gpu_factories.h"

namespace gradkv::conformance {

using namespace std::chrono_literals;

// Where ranks wait for each other. It lives in a shared mapping, to serve threads and processes.
class Rendezvous {
 public:
  explicit Rendezvous(int workers) : workers_(workers) {}

  void Sync() {
    const int everyone = ((arrivals_++ / workers_) + 1) * workers_;
    const auto deadline = std::chrono::steady_clock::now() + 120s;
    while (arrivals_ < everyone) {
      if (abandoned_) throw std::runtime_error("another rank gave up");
      if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("a rank is stuck");
      std::this_thread::sleep_for(200us);
    }
  }

  std::vector<Values> Gather(int rank, const Values& mine) {
    Slot& own = slots_.at(static_cast<std::size_t>(rank));
    if (mine.size() > own.values.size()) throw std::length_error("too much to gather");
    own.count = static_cast<std::ptrdiff_t>(mine.size());
    std::ranges::copy(mine, own.values.begin());
    Sync();
    std::vector<Values> all(static_cast<std::size_t>(workers_));
    for (std::size_t i = 0; i < all.size(); ++i) {
      const Slot& slot = slots_.at(i);
      all[i].assign(slot.values.begin(), slot.values.begin() + slot.count);
    }
    Sync();
    return all;
  }

  void Abandon() { abandoned_ = true; }

 private:
  struct Slot {
    std::array<double, 64> values = {};
    std::ptrdiff_t count = 0;
  };

  int workers_;
  std::atomic<int> arrivals_ = 0;
  std::atomic<bool> abandoned_ = false;
  std::array<Slot, 32> slots_ = {};
};

namespace {

std::shared_ptr<Rendezvous> NewRendezvous(int workers) {
  void* memory =
      mmap(nullptr, sizeof(Rendezvous), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {new (memory) Rendezvous(workers),
          [](Rendezvous* rendezvous) { munmap(rendezvous, sizeof(Rendezvous)); }};
}

std::string NewJob() {
  static int jobs = 0;
  return "conformance-" + std::to_string(getpid()) + "-" + std::to_string(jobs++);
}

void RunThreads(int workers, const std::function<void(int)>& run) {
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(workers));
  for (int rank = 0; rank < workers; ++rank) threads.emplace_back(run, rank);
}

// A child prints its own failures, and its exit status tells the parent that there were some.
void RunProcesses(int workers, const std::function<void(int)>& run) {
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < workers; ++rank) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);  // A hung rank must not outlive the suite.
      alarm(300);
      run(rank);
      std::fflush(nullptr);
      _exit(testing::Test::HasFailure() ? 1 : 0);
    }
    children.push_back(child);
  }
  for (std::size_t rank = 0; rank < children.size(); ++rank) {
    int status = -1;
    waitpid(children[rank], &status, 0);
    EXPECT_EQ(status, 0) << "the wait status of rank " << rank;
  }
}

Values GradientOf(int seed, int source, std::size_t length) {
  return Pattern((static_cast<std::uint64_t>(seed) << 16) + static_cast<std::uint64_t>(source),
                 length);
}

}  // namespace

Tensor HostTensor(const Shape& shape, DType dtype) {
  Tensor tensor;
  tensor.dtype = dtype;
  tensor.shape = shape;
  // Exactly sized, so that a sanitizer sees any access past the end.
  const auto memory = std::make_shared<Bytes>(tensor.bytes());
  tensor.data = memory->data();
  tensor.owner = memory;
  return tensor;
}

std::vector<std::int64_t> EdgeLengths(DType dtype) {
  constexpr std::int64_t kShare = std::int64_t{12} * 64;
  const auto cut = static_cast<std::int64_t>(65536 / DTypeSize(dtype));
  const std::int64_t even = ((cut / kShare) + 1) * kShare;
  return {0, 1, 15, 16, 17, 63, 64, 65, cut - 1, cut, cut + 1, even - 1, even, even + 1, even + 64};
}

Buffer::operator Tensors() const {
  return std::vector<TensorView>(tensors_.begin(), tensors_.end());
}

const Tensor& Buffer::view(int device) const {
  return tensors_.at(static_cast<std::size_t>(device));
}

Buffer Buffer::Slice(std::int64_t first, const Shape& shape) const {
  Buffer slice = *this;
  for (Tensor& tensor : slice.tensors_) {
    tensor.data = static_cast<std::byte*>(tensor.data) +
                  (static_cast<std::size_t>(first) * DTypeSize(tensor.dtype));
    tensor.shape = shape;
  }
  return slice;
}

void Buffer::Write(int device, const Bytes& bytes) const {
  if (bytes.size() != view(device).bytes()) throw std::length_error("wrong size for this buffer");
  if (!bytes.empty()) factory_->copy(view(device).data, bytes.data(), bytes.size());
}

void Buffer::Write(const Values& values) const {
  const Bytes bytes = Encode(values, view().dtype);
  for (int device = 0; device < factory_->devices; ++device) Write(device, bytes);
}

Bytes Buffer::ReadBytes() const {
  std::vector<Bytes> copies;
  for (const Tensor& tensor : tensors_) {
    Bytes& bytes = copies.emplace_back(tensor.bytes());
    if (!bytes.empty()) factory_->copy(bytes.data(), tensor.data, bytes.size());
    EXPECT_TRUE(bytes == copies.front()) << "device " << copies.size() - 1 << " differs from 0";
  }
  return copies.front();
}

Values Buffer::Read() const { return Decode(ReadBytes(), view().dtype); }

Worker::Worker(const Factory& factory, StoreOptions options, Rendezvous& rendezvous)
    : kv(factory.create(options)),
      factory_(&factory),
      options_(std::move(options)),
      rendezvous_(&rendezvous),
      rank_(options_.rank.value_or(0)) {}

Buffer Worker::New(const Shape& shape, DType dtype) const {
  std::vector<Tensor> tensors;
  for (int device = 0; device < factory_->devices; ++device) {
    const Tensor& tensor = tensors.emplace_back(factory_->allocate(rank_, device, shape, dtype));
    const Bytes junk(tensor.bytes(), std::byte{0x5a});
    if (!junk.empty()) factory_->copy(tensor.data, junk.data(), junk.size());
  }
  return {*factory_, std::move(tensors)};
}

Buffer Worker::Holding(const Values& values, DType dtype) const {
  Buffer buffer = New({std::ssize(values)}, dtype);
  buffer.Write(values);
  return buffer;
}

Buffer Worker::Empty(const Shape& shape, DType dtype) {
  const std::vector<std::string> places = factory_->places(rank_);
  std::vector<Tensor> tensors(static_cast<std::size_t>(factory_->devices));
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    tensors[i] = kv.Empty(shape, dtype, places[i % places.size()]);
  }
  return {*factory_, std::move(tensors)};
}

void Worker::WriteGradient(const Buffer& buffer, int seed) const {
  for (int device = 0; device < factory_->devices; ++device) {
    const Tensor& tensor = buffer.view(device);
    buffer.Write(device, Encode(GradientOf(seed, source(device), tensor.size()), tensor.dtype));
  }
}

Buffer Worker::Gradient(int seed, std::int64_t length, DType dtype) const {
  Buffer buffer = New({length}, dtype);
  WriteGradient(buffer, seed);
  return buffer;
}

Values Worker::Total(int seed, std::int64_t length) const {
  Values total(static_cast<std::size_t>(length));
  for (int source = 0; source < sources(); ++source) {
    const Values gradient = GradientOf(seed, source, total.size());
    for (std::size_t i = 0; i < total.size(); ++i) total[i] += gradient[i];
  }
  return total;
}

Values Worker::Init(const Key& key, std::int64_t length, DType dtype) {
  std::uint64_t seed = 1;
  for (const char c : key.name()) seed = (seed * 131) + static_cast<unsigned char>(c);
  Values values = Pattern(seed, static_cast<std::size_t>(length));
  kv.Init(key, Holding(values, dtype));
  return values;
}

Values Worker::Pull(const Key& key, std::int64_t length, DType dtype) {
  const Buffer out = New({length}, dtype);
  kv.Pull(key, out);
  return out.Read();
}

Values Worker::Round(const Key& key, int seed, std::int64_t length, DType dtype) {
  const Buffer out = New({length}, dtype);
  kv.PushPull(key, Gradient(seed, length, dtype), out);
  return out.Read();
}

void Worker::Sync() { rendezvous_->Sync(); }

std::vector<Values> Worker::Gather(const Values& mine) { return rendezvous_->Gather(rank_, mine); }

void Worker::ExpectRanksAgree(const Buffer& buffer) {
  std::uint32_t hash = 0;
  for (const std::byte byte : buffer.ReadBytes()) {
    hash = (hash * 16777619) ^ std::to_integer<std::uint32_t>(byte);
  }
  const Values mine = {static_cast<double>(hash)};
  EXPECT_TRUE(Gather(mine).front() == mine) << "its bits differ from rank 0's";
}

void InAChild(const std::function<void()>& body) {
  RunProcesses(1, [&](int) {
    try {
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << "threw: " << error.what();
    }
  });
}

void Conformance::SetUp() { NeedCudaGpus(GetParam().cuda_gpus); }

void Conformance::OnEachWorker(const Body& body) { RunRanks(GetParam(), body); }

void Conformance::OnEachWorker(const Configure& configure, const Body& body) {
  RunRanks(GetParam(), configure, body);
}

void RunRanks(const Factory& factory, const Body& body) {
  RunRanks(factory, [](StoreOptions&) {}, body);
}

void RunRanks(const Factory& factory, const Configure& configure, const Body& body) {
  const std::string job = NewJob();
  const std::vector<std::string> servers = factory.start_servers(std::nullopt);
  const std::shared_ptr<Rendezvous> rendezvous = NewRendezvous(factory.workers);
  const auto run = [&](int rank) {
    SCOPED_TRACE(RankName(rank));
    try {
      StoreOptions options{.rank = rank, .world_size = factory.workers, .job = job, .timeout = 60s};
      options.servers = servers;
      configure(options);
      rendezvous->Sync();  // A short timeout should not be spent on starting the ranks.
      Worker worker(factory, options, *rendezvous);
      body(worker);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "threw: " << error.what();
      rendezvous->Abandon();
    }
    if (testing::Test::HasFatalFailure()) rendezvous->Abandon();
    factory.finish();
  };
  if (factory.processes) {
    RunProcesses(factory.workers, run);
  } else {
    RunThreads(factory.workers, run);
  }
}

void DisownThreads(StoreOptions& options) {
  if (HasOtherThreads()) options.other_threads = [] { return false; };
}

std::string RankName(int rank) { return "rank " + std::to_string(rank); }

OptimizerOptions Only(std::vector<Key> keys, bool reset) {
  return {.keys = std::move(keys), .reset = reset};
}

}  // namespace gradkv::conformance
