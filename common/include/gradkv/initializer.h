// First values that a key's owners make themselves, so that nobody ever holds the whole key.
// An element depends only on the initializer and its own index, whatever the backend and sharding.
#pragma once

#include <cstdint>
#include <variant>

namespace gradkv {

struct Constant {
  double value = 0;
};

// Between -scale and scale.
struct Uniform {
  double scale = 0.07;
  std::uint64_t seed = 0;
};

struct Normal {
  double std = 0.01;
  double mean = 0;
  std::uint64_t seed = 0;
};

// Later releases may add alternatives.
using Initializer = std::variant<Constant, Uniform, Normal>;

}  // namespace gradkv
