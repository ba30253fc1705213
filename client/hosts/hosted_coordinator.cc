#include "client/hosts/hosted_coordinator.h"

#include <algorithm>
#include <utility>

#include "client/runtime/exit_hold.h"
#include "client/runtime/grpc/server_note.h"
#include "server/attempt.h"

namespace gradkv {

HostedCoordinator::HostedCoordinator(const StoreOptions& options, std::vector<Endpoint> endpoints,
                                     const server::Server* own)
    : GrpcCoordinator(options, std::move(endpoints)), heap_(host().heap()) {
  for (int server = 0; server < servers().size(); ++server) {
    const Endpoint& endpoint = servers().endpoints()[server];
    if (endpoint.in_worker() && endpoint.ranks.front() == host().JobRank(0)) near_server_ = server;
  }
  note_ = WriteServerNote(servers().endpoints());
  if (own == nullptr) return;
  hosts_it_ = true;
  attempt_ = own->Find(servers().attempt());
  if (const auto attempt = attempt_.lock(); attempt && options.memory_limit) {
    attempt->pool()->set_limit(*options.memory_limit);
  }
  SetResolver(/*with_own_memory=*/true);
}

// The worker that hosts the server lends any of its memory, and the others what is shared.
std::uint64_t HostedCoordinator::Lend(int server, wire::Bytes bytes) const {
  if (server != near_server_ || bytes.empty()) return 0;
  return hosts_it_ ? reinterpret_cast<std::uintptr_t>(bytes.data())
                   : heap_->Locate(bytes.data(), bytes.size());
}

void HostedCoordinator::SetResolver(bool with_own_memory) {
  const std::shared_ptr<server::Attempt> attempt = attempt_.lock();
  if (!attempt) return;
  attempt->loans().Set([with_own_memory, own = rank(), source = servers().source(), heap = heap_](
                           int rank, std::uint64_t at, std::size_t bytes) -> std::byte* {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it went to the server and back as a number.
    if (rank == own) return with_own_memory ? reinterpret_cast<std::byte*>(at) : nullptr;
    return std::ranges::binary_search(source, rank) ? heap->Resolve(at, bytes) : nullptr;
  });
}

void HostedCoordinator::Recall() { SetResolver(/*with_own_memory=*/false); }

// The cause goes first, or the server might give the recall as one.
void HostedCoordinator::Halt() noexcept {
  GrpcCoordinator::Halt();
  Recall();
}

void HostedCoordinator::Leave() {
  GrpcCoordinator::Leave();
  Recall();
  note_.Close();
  if (hosts_it_) HoldExitFor(attempt_);
}

}  // namespace gradkv
