#pragma once

#include <spdlog/logger.h>

namespace gradkv {

// Writes to standard error, at the level that GRADKV_LOG names (default: info). It is not in
// spdlog's registry, so a program's own spdlog settings and gradkv's never meet.
spdlog::logger& Log();

}  // namespace gradkv
