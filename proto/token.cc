#include "proto/token.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <spdlog/fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>

#include "common/core/error.h"
#include "common/core/home.h"
#include "common/core/text.h"
#include "proto/access.h"

namespace gradkv::wire {
namespace {

constexpr std::size_t kMaxTokenBytes = 1024;

std::string CheckToken(std::string_view text, std::string_view what) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  text = Trim(text);
  const auto visible = [](char c) { return c > ' ' && c <= '~'; };
  if (text.empty() || text.size() > kMaxTokenBytes || !std::ranges::all_of(text, visible)) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "the token in {} must be one word of up to {} ASCII characters, saved as plain "
                    "text and not as UTF-16. `openssl rand -hex 32` makes one.",
                    what, kMaxTokenBytes);
  }
  return std::string(text);
}

std::filesystem::path UserTokenPath() {
  return HomeFolder().value_or("/nonexistent") / ".config/gradkv/token";
}

// It appears whole or not at all, and of servers that start together the first one's stays.
bool CreateSecret(const std::filesystem::path& path, std::string_view text) {
  std::error_code seen_below;
  create_directories(path.parent_path(), seen_below);
  std::string draft = path.native() + ".XXXXXX";
  const int file = mkstemp(draft.data());  // Only its owner may read it.
  if (file < 0) return false;
  const bool made = write(file, text.data(), text.size()) == std::ssize(text) && fsync(file) == 0 &&
                    (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int cause = errno;
  close(file);
  unlink(draft.c_str());
  errno = cause;
  return made;
}

}  // namespace

std::optional<std::string> FindToken(const std::string& file) {
  if (!file.empty()) return CheckToken(ReadSecret(file, "--token-file"), Quote(file));
  const std::optional<std::string> token = GetEnv("GRADKV_TOKEN");
  const std::optional<std::string> path = GetEnv("GRADKV_TOKEN_FILE");
  if (token && path) {
    throw Error(ErrorCode::kInvalidArgument,
                "GRADKV_TOKEN and GRADKV_TOKEN_FILE are both set. Unset one.");
  }
  if (path) return CheckToken(ReadSecret(*path, "GRADKV_TOKEN_FILE"), Quote(*path));
  if (token) return CheckToken(*token, "GRADKV_TOKEN");
  return std::nullopt;
}

std::optional<std::string> FindUserToken() {
  const std::string path = UserTokenPath();
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  if (status.st_uid != geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0 ||
      status.st_size == 0) {
    throw MakeError(
        ErrorCode::kPermissionDenied,
        "the token in {} is empty or open to other users. Remove it, and gradkv-server makes a "
        "new one.",
        Quote(path));
  }
  return CheckToken(ReadSecret(path, "the default token"), Quote(path));
}

std::string MakeUserToken() {
  if (std::optional<std::string> token = FindUserToken()) return *token;
  const std::filesystem::path path = UserTokenPath();
  std::optional<std::string> token =
      CreateSecret(path, RandomHex() + '\n') ? FindUserToken() : std::nullopt;
  if (token) return *token;
  throw MakeError(ErrorCode::kPermissionDenied,
                  "cannot keep a token in {}: {}. Set HOME to a folder that you can write, or give "
                  "the server and its workers one in GRADKV_TOKEN.",
                  Quote(path.native()), std::generic_category().message(errno));
}

std::string RandomHex() {
  std::array<unsigned char, 32> bytes = {};
  if (RAND_bytes(bytes.data(), bytes.size()) != 1) {
    throw Error(ErrorCode::kInternal, "OpenSSL has no random numbers. Check its configuration.");
  }
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

std::string Prove(std::string_view token, std::string_view challenge) {
  const std::string text = fmt::format("gradkv worker {}", challenge);
  std::array<unsigned char, EVP_MAX_MD_SIZE> mac = {};
  unsigned int size = 0;
  if (HMAC(EVP_sha256(), token.data(), static_cast<int>(token.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(), mac.data(),
           &size) == nullptr) {
    throw Error(ErrorCode::kInternal, "OpenSSL has no HMAC-SHA256. Check its configuration.");
  }
  return {mac.begin(), mac.begin() + size};
}

bool IsProof(std::string_view proof, std::string_view token, std::string_view challenge) {
  const std::string right = Prove(token, challenge);
  return proof.size() == right.size() &&
         CRYPTO_memcmp(proof.data(), right.data(), right.size()) == 0;
}

}  // namespace gradkv::wire
