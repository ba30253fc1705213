#pragma once

#include <string>

namespace gradkv {

// Equal for the workers that can share memory.
std::string HostId();

}  // namespace gradkv
