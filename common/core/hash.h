#pragma once

#include <string>
#include <string_view>

namespace gradkv {

// 32 hexadecimal digits that stand for any text, alike in every build.
std::string HashName(std::string_view text);

}  // namespace gradkv
