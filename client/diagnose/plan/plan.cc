#include "client/diagnose/plan/plan.h"

#include <algorithm>
#include <limits>
#include <set>
#include <span>
#include <utility>

#include "common/core/error.h"
#include "common/core/tensor.h"
#include "common/engine/shard.h"
#include "common/memory/host_memory.h"

namespace gradkv::diagnose {
namespace {

using Keys = std::span<const KeyCost>;

constexpr std::size_t kBlocks = 2;  // One for each of a GPU's streams.
constexpr std::size_t kNoLimit = std::numeric_limits<std::size_t>::max();

bool IsFloat(const ModelTensor& tensor) {
  return !tensor.dtype || IsTrainable(*tensor.dtype) || tensor.dtype == DType::kFloat64;
}

// Only MXNet's checkpoints mark these. Elsewhere batch normalisation's go by their usual names.
bool IsStatistic(std::string_view name) {
  return name.starts_with("aux:") || name.ends_with("running_mean") ||
         name.ends_with("running_var");
}

DType DTypeInTraining(const ModelTensor& tensor, std::optional<DType> cast) {
  if (cast && IsFloat(tensor)) return *cast;
  if (tensor.dtype && tensor.dtype != DType::kFloat64) return *tensor.dtype;
  throw MakeError(
      ErrorCode::kInvalidArgument,
      "the tensor {} is {}, which optimizers do not take. Say what the model is trained "
      "in: --dtype float32, float16 or bfloat16.",
      QuoteName(tensor.name), tensor.dtype ? "float64" : "a float of 8 bits or fewer");
}

std::size_t Bytes(const KeyCost& key) { return key.size * DTypeSize(key.dtype); }

// A float32 key never has a master copy, so all that it costs beyond its value is state.
std::size_t StatePerElement(const Optimizer& optimizer) {
  return Shard::BytesPerElement(DType::kFloat32, optimizer) - sizeof(float);
}

std::size_t MasterPerElement(const KeyCost& key) {
  return Shard::BytesPerElement(key.dtype, key.optimizer) - StatePerElement(key.optimizer) -
         DTypeSize(key.dtype);
}

// MXNet and PyTorch keep the state in the weights' dtype, unless there is a master copy.
StoreBytes FrameworkState(Keys keys, const Optimizer& optimizer) {
  const std::size_t wide = StatePerElement(optimizer);
  StoreBytes bytes;
  for (const KeyCost& key : keys) {
    const std::size_t width = DTypeSize(key.dtype);
    const std::size_t master = MasterPerElement(key);
    bytes.weights += key.size * master;
    bytes.optimizer_state += key.size * (master > 0 ? wide : wide / sizeof(float) * width);
  }
  return bytes;
}

PlacementPlan Replicated(Keys keys, const TrainingJob& job) {
  return {"replicated", std::vector(job.gpus, FrameworkState(keys, job.optimizer))};
}

// The owner has the sum and the stored weights beside its replica. One GPU has nothing to sum.
PlacementPlan SingleGpu(Keys keys, const TrainingJob& job, const Replica& replica) {
  PlacementPlan plan{"single-gpu", std::vector<StoreBytes>(job.gpus)};
  StoreBytes& owner = plan.gpus.front() = FrameworkState(keys, job.optimizer);
  if (job.gpus > 1) {
    owner.weights += replica.weights;
    owner.staging += replica.gradients;
  }
  return plan;
}

std::size_t MostBlock(const TrainingJob& job) {
  return MostBlockBytes(job.gpu_memory.value_or(kNoLimit));
}

std::size_t BlockOf(Keys keys, const TrainingJob& job) {
  Partition partition(job.gpus);
  std::size_t growth = 1;
  for (const KeyCost& key : keys) {
    growth = std::max(growth, BucketGrowth(key.dtype));
    partition.Place(key.size, DTypeSize(key.dtype));
  }
  return BlockBytes(partition, growth, MostBlock(job));
}

// Those of two buckets, and one more: a tied weight's lasts for the whole pass. A large tensor is a
// bucket by itself, and a bare count has no tensor to go by.
std::size_t GradientsInBuckets(Keys keys, const TrainingJob& job, const Replica& replica) {
  const bool is_count = job.tensors.front().name.empty();
  std::vector<std::size_t> sizes = {MostBlockBytes(kNoLimit), MostBlockBytes(kNoLimit), 0};
  if (!is_count) std::ranges::transform(keys, std::back_inserter(sizes), Bytes);
  std::ranges::partial_sort(sizes, sizes.begin() + 3, std::greater());
  return std::min(replica.gradients, sizes[0] + sizes[1] + sizes[2]);
}

PlacementPlan OnDevices(Keys keys, const TrainingJob& job) {
  PlacementPlan plan{"device", std::vector<StoreBytes>(job.gpus)};
  const std::size_t state = StatePerElement(job.optimizer);
  Partition partition(job.gpus);
  for (const KeyCost& key : keys) {
    for (const Slice& slice : partition.Place(key.size, DTypeSize(key.dtype))) {
      plan.gpus[slice.owner].weights += slice.size * MasterPerElement(key);
      plan.gpus[slice.owner].optimizer_state += slice.size * state;
      if (key.holds_average) plan.gpus[slice.owner].staging += slice.size * sizeof(float);
    }
  }
  const std::size_t block = job.gpus > 1 ? BlockOf(keys, job) : 0;
  for (StoreBytes& gpu : plan.gpus) gpu.staging += kBlocks * block;
  return plan;
}

std::size_t AllShards(Keys keys) {
  std::size_t bytes = 0;
  for (const KeyCost& key : keys) bytes += key.size * key.bytes_per_element();
  return bytes;
}

// Owners keep a copy of the weights, and an average of their dtype even for one GPU. Each of a
// GPU's blocks has a column on the host.
PlacementPlan OnHost(Keys keys, const TrainingJob& job) {
  const std::size_t block = BlockOf(keys, job);
  const StoreBytes on_gpu{.staging = (kBlocks * block) + (keys.size() * kOffloadRecordBytes)};
  std::size_t on_host = job.gpus * kBlocks * (block / job.gpus);
  for (const KeyCost& key : keys) {
    on_host += key.size * (Shard::BytesPerElement(key.dtype, key.optimizer) + DTypeSize(key.dtype));
  }
  return {"local", std::vector(job.gpus, on_gpu), on_host};
}

// Whole pages, and a spare one.
std::size_t Pinned(std::size_t bytes) { return RoundUp(bytes, PageSize()) + PageSize(); }

// A lone worker pins a weight and a gradient. Several GPUs sum first, in fp32, and each pins the
// part that it relays. Either way the servers keep room for one gradient.
PlacementPlan OnServers(Keys keys, const TrainingJob& job) {
  std::size_t on_servers = AllShards(keys);
  std::size_t on_host = job.gpus * keys.size() * kDescriptorBytes;
  std::vector<KeyCost> sums;
  for (const KeyCost& key : keys) {
    const std::size_t sum = key.size * sizeof(float);
    sums.push_back({key.size, DType::kFloat32, Sum{}});
    on_servers += Bytes(key) + sum;
    if (job.gpus == 1) on_host += Pinned(2 * Bytes(key));
    if (job.gpus > 1) on_host += Pinned(sum) + Bytes(key) + (Bytes(key) < sum ? sum : 0);
  }
  const StoreBytes on_gpu{.staging = job.gpus > 1 ? kBlocks * BlockOf(sums, job) : 0};
  return {"distributed", std::vector(job.gpus, on_gpu), on_host, on_servers};
}

}  // namespace

const StoreBytes& PlacementPlan::fullest() const {
  return *std::ranges::max_element(gpus, {}, &StoreBytes::total);
}

const StoreBytes& PlacementPlan::lightest() const {
  return *std::ranges::min_element(gpus, {}, &StoreBytes::total);
}

Plan::Plan(TrainingJob training_job) : job(std::move(training_job)) {
  for (const ModelTensor& tensor : job.tensors) {
    if (tensor.size == 0) continue;
    const DType dtype = DTypeInTraining(tensor, job.dtype);
    if (!IsFloat(tensor) || IsStatistic(tensor.name)) {
      replica.buffers += tensor.size * DTypeSize(dtype);
      continue;
    }
    keys.push_back({tensor.size, dtype, job.optimizer, /*holds_average=*/job.gpus > 1,
                    /*keeps_value=*/false});
    parameters += tensor.size;
    replica.weights += Bytes(keys.back());
  }
  if (keys.empty()) {
    throw Error(ErrorCode::kInvalidArgument,
                "the model has no floating-point weights to train. If it is quantised, count its "
                "parameters and use --params.");
  }
  replica.gradients = replica.weights;
  replica.activations = job.activations.value_or(0);
  single_gpu = SingleGpu(keys, job, replica);
  replicated = Replicated(keys, job);
  device = OnDevices(keys, job);
  local = OnHost(keys, job);
  distributed = OnServers(keys, job);
  single_gpu.gradients = replicated.gradients = replica.gradients;
  local.gradients = GradientsInBuckets(keys, job, replica);
  device.gradients = distributed.gradients = job.gpus > 1 ? local.gradients : replica.gradients;
}

std::size_t Plan::Total(const PlacementPlan& placement, const StoreBytes& gpu) const {
  return replica.total() + placement.gradients + gpu.total();
}

std::size_t Plan::Need(const PlacementPlan& placement) const {
  return Total(placement, placement.fullest()) + job.overhead;
}

std::optional<bool> Plan::Fits(const PlacementPlan& placement) const {
  if (!job.gpu_memory) return std::nullopt;
  return Need(placement) <= *job.gpu_memory;
}

std::optional<int> Plan::GpusForDevice() const {
  // GpusToFit counts one block.
  const std::size_t taken = Total(local, {}) + job.overhead + ((kBlocks - 1) * MostBlock(job));
  if (!job.gpu_memory || *job.gpu_memory <= taken) return std::nullopt;
  std::vector<KeyCost> shared = keys;
  for (KeyCost& key : shared) key.holds_average = true;  // Which a lone GPU does not.
  return GpusToFit(shared, job.gpus, *job.gpu_memory - taken, MostBlock(job));
}

std::string Plan::DTypeNames() const {
  std::set<std::string_view> names;
  for (const KeyCost& key : keys) names.insert(DTypeName(key.dtype));
  std::string text;
  for (const std::string_view name : names) text.append(text.empty() ? "" : " and ").append(name);
  return text;
}

}  // namespace gradkv::diagnose
