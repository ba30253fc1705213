#pragma once

#include <cstddef>
#include <string>

#include "gradkv/initializer.h"
#include "gradkv/tensor.h"

namespace gradkv {

// "Normal(std=0.1, mean=0, seed=1)".
std::string Describe(const Initializer& initializer);

// Throws kInvalidArgument for a number out of range, or a dtype that cannot hold the values.
void Validate(const Initializer& initializer, DType dtype);

// Writes a key's elements [first, first + size) to host memory.
void Generate(const Initializer& initializer, DType dtype, std::size_t first, std::size_t size,
              void* to);

}  // namespace gradkv
