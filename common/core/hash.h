#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace gradkv {

// 32 hexadecimal digits that stand for any text, alike in every build.
std::string HashName(std::string_view text);

// XXH3-64, which runs at the speed of memory.
std::uint64_t HashBytes(const void* data, std::size_t bytes);

}  // namespace gradkv
