// The secret that admits a worker, and how a worker proves that it has it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace gradkv::wire {

// From `file` if that is not empty, else from GRADKV_TOKEN or the file that GRADKV_TOKEN_FILE
// names. Space around it, and an editor's byte order mark, do not count.
std::optional<std::string> FindToken(const std::string& file = {});

// The token in ~/.config/gradkv/token, which serves where none is given. Both throw if another user
// could read that file. The second makes it if there is none.
std::optional<std::string> FindUserToken();
std::string MakeUserToken();

std::string RandomHex();  // For a challenge, or a fresh secret.
std::string Prove(std::string_view token, std::string_view challenge);
bool IsProof(std::string_view proof, std::string_view token, std::string_view challenge);

}  // namespace gradkv::wire
