#include "client/checkpoint/path.h"

#include <optional>
#include <string>
#include <string_view>

#include "common/core/error.h"
#include "common/core/home.h"

namespace gradkv {
namespace {

// With one slash too, since a path library makes "s3:/bucket" of "s3://bucket".
bool IsUrl(std::string_view text) {
  const std::size_t slash = text.find('/');
  return slash != text.npos && text.substr(0, slash).ends_with(':');
}

}  // namespace

std::filesystem::path ResolveFolder(const std::filesystem::path& typed) {
  const std::string& text = typed.native();
  if (text.empty() || text.find('\0') != std::string::npos) {
    throw MakeError(ErrorCode::kInvalidArgument, "the folder's path {}. Pass a folder's path.",
                    text.empty() ? "is empty" : "has a null byte");
  }
  if (IsUrl(text)) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} is a URL, and checkpoints go to folders. Pass one on rank 0's host, and "
                    "copy it from there. For a local folder of that name, put ./ before it.",
                    Quote(text));
  }
  if (!text.starts_with('~')) return typed;
  const std::string first = typed.begin()->native();
  const std::optional<std::filesystem::path> home = HomeFolder(first.substr(1));
  if (!home) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} names no user's home on rank 0's host. Pass the whole path.", Quote(first));
  }
  std::filesystem::path expanded = home->native() + text.substr(first.size());
  std::error_code unknown;
  if (exists(typed, unknown) && !exists(expanded, unknown)) {  // Or a run would start afresh.
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} means {}, which is not there, but the working folder has one that is named "
                    "with a tilde. Move that one there, or put ./ before the path.",
                    Quote(text), Quote(expanded.native()));
  }
  return expanded;
}

}  // namespace gradkv
