#pragma once

#include <span>

#include "gradkv/experimental.h"

namespace gradkv {

Norms NormsOnCpu(std::span<const float> values);

}  // namespace gradkv
