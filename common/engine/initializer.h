#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "gradkv/initializer.h"
#include "gradkv/tensor.h"

namespace gradkv {

// "Normal(std=0.1, mean=0, seed=1)".
std::string Describe(const Initializer& initializer);

// Throws kInvalidArgument for a number out of range, or a dtype that cannot hold the values.
void Validate(const Initializer& initializer, DType dtype);

// The shape of a key that is dealt, or zeros.
struct DealtShape {
  std::int64_t rows = 0;
  std::size_t width = 0;
};

// Writes what lies at a key's places [first, first + size) to host memory.
void Generate(const Initializer& initializer, DType dtype, std::size_t first, std::size_t size,
              void* to, DealtShape dealt = {});

}  // namespace gradkv
