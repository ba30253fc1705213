#pragma once

#include <string_view>

#include "common/core/error.h"
#include "gradkv/store.h"

namespace gradkv {

// A backend of one host would silently ignore these.
inline void RefuseServerOptions(std::string_view backend, const StoreOptions& options) {
  const auto refuse = [backend](std::string_view option) {
    throw MakeError(ErrorCode::kInvalidArgument,
                    "{} is for the \"distributed\" backend, and this store is {}. Leave it out.",
                    option, Quote(backend));
  };
  if (!options.servers.empty()) refuse("servers");
  if (options.mode != "sync") refuse(fmt::format("mode={}", Quote(options.mode)));
  if (!options.compression.empty()) refuse("compression");
}

}  // namespace gradkv
