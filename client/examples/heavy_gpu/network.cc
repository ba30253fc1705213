#include "network.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

namespace heavy_gpu {

using gradkv::Purpose;

Parameter::Parameter(gradkv::Pool& pool, std::size_t size)
    : weights_(pool.Allocate(size * sizeof(float), Purpose::kWeights)),
      gradient_(pool.Allocate(size * sizeof(float), Purpose::kGradients)) {
  std::minstd_rand random(size);
  std::uniform_real_distribution<float> uniform(-0.1F, 0.1F);
  std::ranges::generate(weights(), [&] { return uniform(random); });
}

Replica::Replica(const std::shared_ptr<gradkv::Gpu>& gpu)
    : pool(std::make_shared<gradkv::Pool>(gpu->name(), gpu, std::nullopt)),
      embedding(*pool, kEntities * kWidth),
      classifier(*pool, kTypes * kWidth) {}

double Replica::Backward(std::span<const std::size_t> entities) const {
  std::ranges::fill(embedding.gradient(), 0);
  std::ranges::fill(classifier.gradient(), 0);
  const auto row = [](std::span<float> matrix, std::size_t i) {
    return matrix.subspan(i * kWidth, kWidth);
  };

  double loss = 0;
  for (const std::size_t entity : entities) {
    const std::size_t truth = entity % kTypes;
    const std::span<float> features = row(embedding.weights(), entity);
    std::array<float, kTypes> odds = {};
    for (std::size_t type = 0; type < kTypes; ++type) {
      odds[type] = std::exp(std::inner_product(features.begin(), features.end(),
                                               row(classifier.weights(), type).begin(), 0.0F));
    }
    const float total = std::accumulate(odds.begin(), odds.end(), 0.0F);
    loss -= std::log(odds[truth] / total);

    for (std::size_t type = 0; type < kTypes; ++type) {
      const float error = (odds[type] / total) - (type == truth ? 1.0F : 0.0F);
      for (std::size_t i = 0; i < kWidth; ++i) {
        row(classifier.gradient(), type)[i] += error * features[i];
        row(embedding.gradient(), entity)[i] += error * row(classifier.weights(), type)[i];
      }
    }
  }
  return loss;
}

}  // namespace heavy_gpu
