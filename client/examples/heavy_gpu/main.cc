// The case that gradkv was made for. A network over a large embedding trains with RMSProp on GPUs
// of one size. If each key has one owner, adding GPUs fills that owner until the job fails. The
// `device` backend cuts the key among them, so that adding GPUs makes room.
//
// It needs no GPU: they are emulated, and hold what they are asked to or refuse.
#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "common/core/bytes.h"
#include "gradkv/backend.h"
#include "network.h"
#include "whole_key_backend.h"

namespace heavy_gpu {
namespace {

using gradkv::FormatBytes;
using gradkv::View;

constexpr std::size_t kGpuBytes = std::size_t{32} << 20;
constexpr std::size_t kBatch = 6000;  // For all GPUs together, so that every run learns the same.
constexpr int kSteps = 10;

struct Run {
  std::string failure;
  std::vector<double> losses;
  std::vector<float> embedding;
  std::vector<std::size_t> peaks;  // On each GPU: the replica and the store.
  std::string report;
};

Run Train(const std::string& backend, int gpus) {
  const std::shared_ptr<gradkv::Platform> platform = gradkv::OpenEmulated();
  gradkv::StoreOptions options{.rank = 0, .world_size = 1};
  std::vector<Replica> replicas;
  std::vector<gradkv::Entry> step = {{"embedding"}, {"classifier"}};
  for (int gpu = 0; gpu < gpus; ++gpu) {
    const Replica& replica = replicas.emplace_back(platform->Open(gpu));
    options.devices.push_back(fmt::format("emu:{}", gpu));
    const auto add = [](gradkv::Entry& entry, std::span<float> gradient, std::span<float> weights) {
      entry.value.push_back(View(gradient));
      entry.out.push_back(View(weights));
    };
    add(step[0], replica.embedding.gradient(), replica.embedding.weights());
    add(step[1], replica.classifier.gradient(), replica.classifier.weights());
  }

  gradkv::Store kv = gradkv::Store::Create(backend, options);
  kv.SetOptimizer(gradkv::RMSProp{.lr = 0.01, .eps = 1e-6, .rescale_grad = 1.0 / kBatch});
  kv.Init({{"embedding", step[0].out}, {"classifier", step[1].out}});

  Run run;
  std::minstd_rand random(kBatch);
  for (int number = 0; number < kSteps; ++number) {
    std::vector<std::vector<std::size_t>> batches(gpus);
    for (std::size_t i = 0; i < kBatch; ++i) batches[i % gpus].push_back(random() % kEntities);
    double loss = 0;
    for (int gpu = 0; gpu < gpus; ++gpu) loss += replicas[gpu].Backward(batches[gpu]);
    run.losses.push_back(loss / kBatch);
    kv.PushPull(step);
  }

  const std::span<float> embedding = replicas.back().embedding.weights();
  run.embedding.assign(embedding.begin(), embedding.end());
  for (int gpu = 0; gpu < gpus; ++gpu) {
    run.peaks.push_back(replicas[gpu].pool->Usage().peak + kv.Memory()[gpu].peak);
  }
  run.report = kv.MemoryReport();
  return run;
}

Run TrainAndPrint(const std::string& backend, int gpus) try {
  Run run = Train(backend, gpus);
  const auto [least, most] = std::ranges::minmax(run.peaks);
  fmt::print("{:<10}{:>5}{:>14}{:>14}   {:.3f} -> {:.3f}\n", backend, gpus, FormatBytes(most),
             FormatBytes(least), run.losses.front(), run.losses.back());
  return run;
} catch (const gradkv::Error& error) {
  if (error.code() != gradkv::ErrorCode::kResourceExhausted) throw;
  fmt::print("{:<10}{:>5}   out of memory\n", backend, gpus);
  Run run;
  run.failure = error.what();
  return run;
}

float LargestDifference(const Run& a, const Run& b) {
  float largest = 0;
  for (std::size_t i = 0; i < a.embedding.size(); ++i) {
    largest = std::max(largest, std::abs(a.embedding[i] - b.embedding.at(i)));
  }
  return largest;
}

void Compare() {
  gradkv::RegisterBackend("whole-key", MakeWholeKeyBackend);

  fmt::print("An embedding of {} trains with RMSProp on emulated GPUs of {} each.\n\n",
             FormatBytes(kEntities * kWidth * sizeof(float)), FormatBytes(kGpuBytes));
  fmt::print("backend    GPUs   fullest GPU  emptiest GPU   loss\n");
  TrainAndPrint("whole-key", 2);
  const Run whole = TrainAndPrint("whole-key", 4);
  const Run too_many = TrainAndPrint("whole-key", 5);
  TrainAndPrint("whole-key", 8);
  const Run even = TrainAndPrint("device", 4);
  const Run eight = TrainAndPrint("device", 8);
  TrainAndPrint("device", 16);

  fmt::print("\nOn 4 GPUs the two backends' embeddings differ by at most {:.1e}.\n",
             LargestDifference(whole, even));
  fmt::print("\nThe store's part of that memory, under whole-key on 4 GPUs:\n{}\n", whole.report);
  fmt::print("\nUnder whole-key on 5:\n{}\n", too_many.failure);
  fmt::print("\nUnder device on 8:\n{}\n", eight.report);
}

}  // namespace
}  // namespace heavy_gpu

int main() try {
  setenv("GRADKV_EMU_MEMORY", std::to_string(heavy_gpu::kGpuBytes).c_str(), /*replace=*/1);
  setenv("GRADKV_LOG", "warn", /*replace=*/0);
  heavy_gpu::Compare();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
