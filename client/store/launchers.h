// What torchrun, MPI, Slurm and DMLC tell a process through its environment.
#pragma once

#include <optional>
#include <string>

#include "client/store/identity.h"

namespace gradkv {

// From the launcher that started this process. Launchers nest, and an inner one passes on the
// variables of an outer one. Throws kInvalidArgument if they disagree and either may be the inner.
std::optional<Identity> IdentityFromLauncher();

// Fills in what the launchers that give this rank and size say about the number of hosts.
void AskLaunchersAboutHosts(Identity& identity);

// What any launcher calls this run. Empty if none names it.
std::string LauncherRunName();

}  // namespace gradkv
