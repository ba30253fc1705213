// Runs one test body on every rank of a backend, and gives it tensors wherever that backend
// wants them. Tests see the store through its public headers alone.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "expect.h"
#include "factory.h"
#include "gradkv/store.h"
#include "model.h"

namespace gradkv::conformance {

// A float32 key that is too small to be cut, and one that is cut and has a ragged last shard.
inline constexpr std::int64_t kSmall = 37;
inline constexpr std::int64_t kLarge = 20011;

// Lengths around vector widths, around the 64 KiB at which keys are cut, and around a length that
// two, three or four owners share equally in units of 64.
std::vector<std::int64_t> EdgeLengths(DType dtype);

// One tensor on each of a worker's devices. Copies share the memory.
class Buffer {
 public:
  Buffer(const Factory& factory, std::vector<Tensor> tensors)
      : factory_(&factory), tensors_(std::move(tensors)) {}

  operator Tensors() const;  // NOLINT(*-explicit-*): stands in for its tensors in every call.
  const Tensor& view(int device = 0) const;

  // Consecutive elements from `first` on, in the same memory.
  Buffer Slice(std::int64_t first, const Shape& shape) const;

  void Write(int device, const Bytes& bytes) const;
  void Write(const Values& values) const;  // The same on every device.

  // Both fail the test unless all devices hold the same bits.
  Bytes ReadBytes() const;
  Values Read() const;

 private:
  const Factory* factory_;
  std::vector<Tensor> tensors_;
};

class Rendezvous;

// One rank. A source is one device of one worker; sources are numbered by rank, then by device.
class Worker {
 public:
  Worker(const Factory& factory, StoreOptions options, Rendezvous& rendezvous);

  const Factory& factory() const { return *factory_; }
  const StoreOptions& options() const { return options_; }
  int rank() const { return rank_; }
  int last_rank() const { return factory_->workers - 1; }
  bool is_last() const { return rank_ == last_rank(); }
  int sources() const { return factory_->workers * factory_->devices; }
  int source(int device) const { return (rank_ * factory_->devices) + device; }

  // The caller's own memory, filled with a value that no test expects.
  Buffer New(const Shape& shape, DType dtype = DType::kFloat32) const;
  Buffer Holding(const Values& values, DType dtype = DType::kFloat32) const;

  // Memory from Store::Empty.
  Buffer Empty(const Shape& shape, DType dtype = DType::kFloat32);

  // Each source's gradient for `seed`, and the exact sum of those of all sources.
  void WriteGradient(const Buffer& buffer, int seed) const;
  Buffer Gradient(int seed, std::int64_t length, DType dtype = DType::kFloat32) const;
  Values Total(int seed, std::int64_t length) const;

  // Makes a key of one dimension, and returns what it holds.
  Values Init(const Key& key, std::int64_t length, DType dtype = DType::kFloat32);
  Values Pull(const Key& key, std::int64_t length, DType dtype = DType::kFloat32);

  // One PushPull of the gradients for `seed`.
  Values Round(const Key& key, int seed, std::int64_t length, DType dtype = DType::kFloat32);

  // These three wait for the other ranks without the store's knowledge.
  void Sync();
  std::vector<Values> Gather(const Values& mine);
  void ExpectRanksAgree(const Buffer& buffer);

  Store kv;

 private:
  const Factory* factory_;
  StoreOptions options_;
  Rendezvous* rendezvous_;
  int rank_;
};

using Body = std::function<void(Worker&)>;
using Configure = std::function<void(StoreOptions&)>;

// For a test of a deadlock. The other ranks may be threads, and a sanitizer has one of its own.
void DisownThreads(StoreOptions& options);

// Runs `body` on all ranks at once, each with a store of a new job.
void RunRanks(const Factory& factory, const Body& body);
void RunRanks(const Factory& factory, const Configure& configure, const Body& body);

// For what a process can do only once, such as starting the driver.
void InAChild(const std::function<void()>& body);

// Every factory.
class Conformance : public testing::TestWithParam<Factory> {
 protected:
  void SetUp() override;

  static void OnEachWorker(const Body& body);
  static void OnEachWorker(const Configure& configure, const Body& body);
};

// The factories with more than one worker.
class SeveralWorkers : public Conformance {};

// One of each kind, for a slow test that the job's size does not bear on.
class EachKind : public Conformance {};

// Those whose rounds go in buckets.
class Buckets : public Conformance {};

// Those whose tensors are on CUDA GPUs.
class CudaTensors : public Conformance {};

std::string RankName(int rank);

// Options that name some keys.
OptimizerOptions Only(std::vector<Key> keys, bool reset = false);

}  // namespace gradkv::conformance
