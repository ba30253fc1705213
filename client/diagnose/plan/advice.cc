#include "client/diagnose/plan/advice.h"

#include <algorithm>
#include <utility>

#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/engine/shard.h"
#include "common/optim/optimizer.h"

namespace gradkv::diagnose {
namespace {

using Choice = std::pair<const PlacementPlan*, std::string>;

constexpr int kMostGpusOfAHost = 16;

std::string WhyDevice(const Plan& plan) {
  const std::size_t need = plan.Need(plan.device);
  const std::size_t replicated = plan.Need(plan.replicated);
  return fmt::format(
      "The update stays on the GPUs, and none is heavy. With the allowance each needs {}, which is "
      "{} {} than under replicated.",
      FormatBytes(need), FormatBytes(std::max(need, replicated) - std::min(need, replicated)),
      need <= replicated ? "less" : "more");
}

std::string WhyLocal(const Plan& plan, std::size_t memory) {
  std::string reason = fmt::format(
      "With the allowance, device needs {} more than each GPU has. Here the store keeps the shards "
      "off the GPUs, in {} of pinned host memory, and each GPU's share of the gradients and "
      "weights "
      "crosses PCIe at every step.",
      FormatBytes(plan.Need(plan.device) - memory), FormatBytes(plan.local.host_bytes));
  if (const std::optional<int> gpus = plan.GpusForDevice(); gpus && *gpus <= kMostGpusOfAHost) {
    reason += fmt::format(" On {} GPUs, device would fit.", *gpus);
  }
  return reason;
}

// `local` puts only buckets on the GPUs, so what is too large is the replica.
std::string WhatWouldFit(const Plan& plan, std::size_t memory) {
  const std::size_t need = plan.Need(plan.local);
  const std::size_t excess = need - memory;
  std::string reason = fmt::format(
      "Even with the store off the GPUs, each needs {} with the allowance, and has {}. More GPUs "
      "do not shrink the model's copy on each. It would fit under local with GPUs that have {} "
      "more",
      FormatBytes(need), FormatBytes(memory), FormatBytes(excess));
  if (excess < plan.replica.activations) {
    reason +=
        fmt::format("; or with at most {} of activations, by a smaller batch or checkpointing",
                    FormatBytes(plan.replica.activations - excess));
  }
  const std::size_t saved_by_16_bits = plan.replica.weights - (2 * plan.parameters);
  if (excess <= saved_by_16_bits) reason += "; or with --dtype bfloat16 --master-weights";
  if (excess <= plan.job.overhead) {
    reason += fmt::format("; or if CUDA takes at most {} (--overhead)",
                          FormatBytes(plan.job.overhead - excess));
  }
  return reason + ". Otherwise the model itself must be sharded, as by FSDP.";
}

// The update is kept on the GPUs where it can be. No placement's speed is predicted.
Choice Choose(const Plan& plan) {
  const auto may_fit = [&plan](const PlacementPlan& p) { return plan.Fits(p).value_or(true); };
  const std::size_t memory = plan.job.gpu_memory.value_or(0);
  if (plan.job.gpus == 1 && may_fit(plan.single_gpu)) {
    return {&plan.single_gpu, "One GPU has nothing to sum or balance, so it needs no store."};
  }
  if (may_fit(plan.device)) return {&plan.device, WhyDevice(plan)};
  if (may_fit(plan.replicated)) {
    return {&plan.replicated,
            "Sharding so little state saves less than the store's own average and buckets take, "
            "so device does not fit, and this does."};
  }
  if (may_fit(plan.local)) return {&plan.local, WhyLocal(plan, memory)};
  return {nullptr, WhatWouldFit(plan, memory)};
}

void NotePrecision(const Plan& plan, std::vector<std::string>& notes) {
  const Optimizer& optimizer = plan.job.optimizer;
  const auto each = [&](DType dtype) {
    constexpr std::size_t kMany = 1024;
    return static_cast<double>(KeyCost{kMany, dtype, optimizer, false, false}.BytesOf(kMany)) /
           kMany;
  };
  const auto narrow = std::ranges::find_if(
      plan.keys, [](const KeyCost& key) { return key.dtype != DType::kFloat32; });
  if (narrow == plan.keys.end()) {
    if (HasMasterWeights(optimizer)) {
      notes.emplace_back("--master-weights changes nothing here: float32 weights need no copy.");
    }
  } else if (HasMasterWeights(optimizer)) {
    notes.push_back(fmt::format(
        "Mixed precision can take more memory: an owner keeps a float32 master copy, and the state "
        "does not shrink. That is {:.3g} bytes a parameter, against {:.3g} in float32. Only each "
        "GPU's own "
        "weights, gradients and activations halve.",
        each(narrow->dtype), each(DType::kFloat32)));
  } else {
    notes.emplace_back(
        "Without --master-weights, small updates to 16-bit weights are rounded away. The copy that "
        "prevents it costs 4 bytes a parameter. gradkv's state goes by --state-dtype; under "
        "single-gpu and replicated it is counted in 16 bits, as MXNet and PyTorch keep it.");
  }
}

std::vector<std::string> Notes(const Plan& plan) {
  std::vector<std::string> notes;
  if (!plan.job.gpu_memory) notes.emplace_back("Add --gpu-memory to see what fits.");
  if (plan.replica.buffers > plan.replica.weights) {
    notes.push_back(fmt::format(
        "Most of this model is not trained here: {} of buffers, against {} of weights. It may be "
        "quantised. To plan for training all of it, count its parameters and use --params.",
        FormatBytes(plan.replica.buffers), FormatBytes(plan.replica.weights)));
  }
  NotePrecision(plan, notes);
  if (StateDTypeOf(plan.job.optimizer) != StateDType::kFloat32) {
    notes.emplace_back(
        "--state-dtype is gradkv's. Under single-gpu and replicated the state is as torch.optim "
        "keeps it.");
  }
  if (plan.job.assigned != nullptr && plan.job.assigned->name == "Muon") {
    notes.emplace_back(
        "Muon is taken to step the matrices, and AdamW the rest, with the embeddings and the head "
        "as their names show them. A count is taken to be all matrices.");
  }
  if (plan.job.assigned != nullptr) {
    notes.emplace_back(
        "In a step, a GPU also holds copies of the weights and the state of a few whole tensors. "
        "With one GPU, this optimizer's state stays on it.");
  }
  if (std::ranges::any_of(plan.job.tensors, &ModelTensor::sparse)) {
    notes.emplace_back("Sparse arrays are counted at their full, dense size.");
  }
  if (const auto* sgd = std::get_if<SGD>(&plan.job.optimizer);
      sgd != nullptr && sgd->momentum == 0) {
    notes.emplace_back("This is SGD without momentum. With it, use --optimizer sgd-momentum.");
  }
  if (plan.job.gpus > 1) {
    notes.emplace_back(
        "The GPUs are taken to be on one host, with a worker for each. Across hosts, "
        "the servers of distributed need 4 more bytes a parameter for each further host.");
    notes.emplace_back(
        "Under single-gpu, GPU 0 keeps the sum, the stored weights and the state, as in MXNet's "
        "nccl store. DataParallel uses GPU 0's own weights and gradients for the first two.");
  }
  return notes;
}

std::vector<std::string> LeftOut(const Plan& plan) {
  std::vector<std::string> left_out;
  if (!plan.job.activations) {
    left_out.emplace_back(
        "Activations, which are often the largest part. Measure one GPU's, and pass "
        "--activations.");
  }
  left_out.push_back(fmt::format(
      "CUDA's context and NCCL's own buffers are outside these figures and the store's ledger. "
      "What fits allows {} on each GPU for them, which is an estimate: set it with --overhead.",
      FormatBytes(plan.job.overhead)));
  left_out.emplace_back(
      "cuDNN's workspaces, the optimizer's temporaries, autocast's 16-bit copies of float32 "
      "weights, and what allocators cache or round up.");
  if (plan.job.gpus > 1) {
    left_out.push_back(fmt::format(
        "Under replicated, DistributedDataParallel's buckets: {} more on each GPU, unless it has "
        "gradient_as_bucket_view=True.",
        FormatBytes(plan.replica.gradients)));
  }
  left_out.push_back(
      fmt::format("Where a placement counts only a bucket of gradients, those that pile up under "
                  "no_sync(), or that the "
                  "script reads: up "
                  "to {} on each GPU. Accumulating without no_sync() adds none.",
                  FormatBytes(plan.replica.gradients)));
  left_out.emplace_back("The servers' small records of each key, and messages in transit.");
  return left_out;
}

}  // namespace

Advice Advise(const Plan& plan) {
  auto [recommended, reason] = Choose(plan);
  const bool one_host_only = recommended == &plan.device || recommended == &plan.local;
  if (one_host_only && plan.job.gpus > kMostGpusOfAHost) {
    reason += " If this many GPUs are on several hosts, use distributed.";
  }
  if (recommended == &plan.replicated && plan.job.gpus > 1 && plan.job.gpu_memory &&
      plan.Need(plan.replicated) + plan.replica.gradients > *plan.job.gpu_memory) {
    reason += fmt::format(
        " But DistributedDataParallel's default buckets take {} more on each GPU, and would not "
        "fit: give it gradient_as_bucket_view=True.",
        FormatBytes(plan.replica.gradients));
  }
  return {recommended, std::move(reason), Notes(plan), LeftOut(plan)};
}

}  // namespace gradkv::diagnose
