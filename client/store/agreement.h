#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "gradkv/backend.h"

namespace gradkv {

// Collective. Makes sure that every worker is in `call` with the same `arguments`, each a line of
// text. If not, all throw kFailedPrecondition with the first line that differs, and both ranks.
// Otherwise it returns every worker's `payload`, which costs no second round trip.
std::vector<std::string> RequireAgreement(Backend& backend, int rank, std::string_view call,
                                          const std::vector<std::string>& arguments,
                                          std::string_view payload = {});

}  // namespace gradkv
