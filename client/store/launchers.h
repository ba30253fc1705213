// What torchrun, MPI, Slurm and DMLC tell a process through its environment.
#pragma once

#include <optional>
#include <string>

#include "client/store/identity.h"

namespace gradkv {

// From the launcher that started this process. Launchers nest, and an inner one passes on the
// variables of an outer one. Throws kInvalidArgument if they disagree and either may be the inner.
std::optional<Identity> IdentityFromLauncher();

// From a launcher that gives this rank and size, if one spread its ranks over several hosts.
std::optional<std::string> LauncherSpansHosts(int rank, int world_size);

// What any launcher calls this run. Empty if none names it.
std::string LauncherRunName();

}  // namespace gradkv
