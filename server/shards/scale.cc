#include "server/shards/scale.h"

#include <span>
#include <vector>

#include "common/core/tensor.h"
#include "common/kernels/cpu/convert.h"

namespace gradkv::server {
namespace {

template <typename Float>
void Multiply(void* data, std::size_t size, double factor) {
  for (Float& value : std::span(static_cast<Float*>(data), size))
    value *= static_cast<Float>(factor);
}

}  // namespace

void Scale(void* data, DType dtype, std::size_t size, double factor) {
  if (factor == 1) return;
  if (dtype == DType::kFloat64) return Multiply<double>(data, size, factor);
  if (dtype == DType::kFloat32) return Multiply<float>(data, size, factor);
  if (!IsTrainable(dtype)) return;
  std::vector<float> wide(size);
  Convert(data, dtype, wide.data(), DType::kFloat32, size);
  Multiply<float>(wide.data(), size, factor);
  Convert(wide.data(), DType::kFloat32, data, dtype, size);
}

}  // namespace gradkv::server
