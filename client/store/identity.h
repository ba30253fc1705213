// Who this worker is: from its arguments, or else from whatever launched it.
#pragma once

#include <optional>
#include <string>

#include "gradkv/store.h"

namespace gradkv {

struct Identity {
  int rank = 0;
  int world_size = 1;
  std::string job;  // Never empty for several workers.

  // Set if the launcher spread the ranks over several hosts: the variables that say so.
  std::optional<std::string> spans_hosts;
  bool on_one_host = true;  // The launcher says so, or the user made up the ranks.
};

// Throws unless the rank and the size are possible. The names are for the message.
void CheckRange(const Identity& identity, const char* rank_name, const char* size_name);

// Throws kInvalidArgument rather than guess, so several workers never end up working alone.
// With `on_servers`, a launcher's name for the run also differs from any other host's,
// and DMLC_ROLE needs a world size. `local` is whether the backend is the one of that name.
Identity FindIdentity(const StoreOptions& options, bool on_servers, bool local);

// The default name of this worker's next store, and the call that moves it on after a join.
std::string NextStoreName(const Identity& identity);
void CountStore(const Identity& identity);

}  // namespace gradkv
