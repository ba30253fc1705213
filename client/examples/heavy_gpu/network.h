// A network over knowledge-base embeddings: it looks an entity up, and predicts its type.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "common/device/device.h"

namespace heavy_gpu {

inline constexpr std::size_t kEntities = 15'000;
inline constexpr std::size_t kWidth = 64;
inline constexpr std::size_t kTypes = 8;

// Weights and their gradient, in a GPU's memory.
class Parameter {
 public:
  // The same size gives the same initial weights.
  Parameter(gradkv::Pool& pool, std::size_t size);

  std::span<float> weights() const { return Floats(weights_); }
  std::span<float> gradient() const { return Floats(gradient_); }

 private:
  // The host can reach an emulated GPU's memory, so plain loops stand in for kernels.
  static std::span<float> Floats(const gradkv::Buffer& buffer) {
    return {reinterpret_cast<float*>(buffer.data()), buffer.size() / sizeof(float)};
  }

  gradkv::Buffer weights_;
  gradkv::Buffer gradient_;
};

// One GPU's copy of the network. It takes from the same capacity as the store.
struct Replica {
  explicit Replica(const std::shared_ptr<gradkv::Gpu>& gpu);

  // Sets the gradients to those of the entities' summed cross-entropy, and returns that.
  double Backward(std::span<const std::size_t> entities) const;

  std::shared_ptr<gradkv::Pool> pool;
  Parameter embedding;
  Parameter classifier;
};

}  // namespace heavy_gpu
