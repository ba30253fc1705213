#pragma once

#include <filesystem>

namespace gradkv {

// The folder that a user means by `typed`: a leading ~ or ~user is that home, as in a shell. Throws
// kInvalidArgument for a URL, and for whatever else names no folder.
std::filesystem::path ResolveFolder(const std::filesystem::path& typed);

}  // namespace gradkv
