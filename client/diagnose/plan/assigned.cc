#include "client/diagnose/plan/assigned.h"

#include <algorithm>

namespace gradkv::diagnose {
namespace {

bool IsEmbeddingOrHead(std::string_view name) {
  const auto has = [name](std::string_view part) { return name.find(part) != name.npos; };
  return std::ranges::any_of(std::array{"embed", "wte", "wpe", "lm_head"}, has);
}

}  // namespace

std::optional<std::vector<std::size_t>> AssignedOptimizer::StateOf(
    const ModelTensor& tensor) const {
  const bool is_count = tensor.name.empty() && tensor.shape.empty();  // Taken for large matrices.
  if (name == "Muon" && !is_count && (tensor.shape.size() != 2 || IsEmbeddingOrHead(tensor.name))) {
    return std::nullopt;
  }
  if (name == "Adafactor" && is_count) return std::vector<std::size_t>();
  if (name == "Adafactor" && tensor.shape.size() > 1) {
    return std::vector{tensor.size / tensor.shape.back(), tensor.size / tensor.shape.end()[-2]};
  }
  return std::vector(arrays, tensor.size);
}

}  // namespace gradkv::diagnose
