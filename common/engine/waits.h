// Waits that can never end, worded alike whether a worker or a server finds them.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "gradkv/error.h"

namespace gradkv {

Error LeftEarly(int leaver, int needed_by, std::string_view needed_for);

Error Deadlock(const std::map<int, std::string>& waits_by_rank);

}  // namespace gradkv
