#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace gradkv {

// "512 B", "1.5 MiB".
std::string FormatBytes(std::size_t bytes);

// Reads "4096", "512MiB" or "1.5 GB", in either case. kB, MB, GB and TB are powers of 1000;
// KiB and a bare K, and their like, are powers of 1024. `what` names the text in the error.
std::size_t ParseBytes(std::string_view text, std::string_view what);

}  // namespace gradkv
