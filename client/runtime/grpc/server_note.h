// How `gradkv status` finds the servers inside a job's workers, whose ports and secret nobody
// chose. Each worker lists them in a memfd, which only its own user can open.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "client/runtime/grpc/endpoint.h"
#include "common/core/file_descriptor.h"

namespace gradkv {

// The note lasts as long as the descriptor. It is empty if the system refuses.
FileDescriptor WriteServerNote(std::span<const Endpoint> servers);

// Those of this user's processes in this network namespace, or of one of them. Each comes once.
std::vector<Endpoint> ReadServerNotes(std::optional<pid_t> only = {});

}  // namespace gradkv
