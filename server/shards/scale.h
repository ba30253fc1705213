#pragma once

#include <cstddef>

#include "gradkv/tensor.h"

namespace gradkv::server {

// Multiplies floats in place. Integers stay, since their sums are exact.
void Scale(void* data, DType dtype, std::size_t size, double factor);

}  // namespace gradkv::server
