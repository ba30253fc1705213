#include "server/roster.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <map>

#include "common/core/limits.h"
#include "common/core/text.h"
#include "proto/contract.h"

namespace gradkv::server {
namespace {

constexpr std::size_t kSpareItems = 1024;  // For replies and notices.

std::string DescribeMode(const v1::Hello& hello) {
  if (hello.has_staleness()) return fmt::format("staleness {}", hello.staleness());
  return "mode " + hello.mode();
}

wire::Compression CompressionOf(const v1::Hello& hello) {
  return {hello.compression(),
          hello.has_threshold() ? std::optional<double>(hello.threshold()) : std::nullopt};
}

std::string DescribeServers(const v1::Hello& hello) {
  std::vector<std::string> addresses;
  for (const auto& server : hello.servers()) addresses.push_back(Printable(server.address()));
  return fmt::format("servers {}", fmt::join(addresses, ","));
}

}  // namespace

void Roster::Check(const v1::Hello& hello) {
  if (hello.protocol() != wire::kProtocol) {
    throw MakeError(ErrorCode::kFailedPrecondition,
                    "it speaks gradkv's protocol {}, and the worker speaks {}. Install the same "
                    "version on both.",
                    wire::kProtocol, hello.protocol());
  }
  if (hello.world_size() > kMaxWorkers || hello.rank() >= hello.world_size()) {
    throw wire::Malformed("it has rank {} of {}, and the limit is {} workers", hello.rank(),
                          hello.world_size(), kMaxWorkers);
  }
  if (hello.servers_size() > wire::kMaxServers ||
      hello.server_index() >= hello.servers_size() + 0U ||
      (hello.server_index() == 0) != (hello.attempt() == 0)) {
    throw wire::Malformed("its servers, server_index and attempt do not fit together");
  }
  const bool async = hello.mode() == "async";
  if (!async && hello.mode() != "sync") throw wire::Malformed("its mode is unknown");
  if (hello.has_staleness() && !async) throw wire::Malformed("staleness needs async");
  if (async && !hello.host().empty()) throw wire::Malformed("async has no sources");
  std::size_t longest = std::max({hello.job().size(), hello.name().size(), hello.host().size()});
  for (const auto& server : hello.servers()) longest = std::max(longest, server.address().size());
  if (longest > 2 * kMaxNameBytes) throw wire::Malformed("it has a name of {} bytes", longest);
  try {
    CompressionOf(hello);
  } catch (const Error&) {
    throw wire::Malformed("its compression is unknown, or does not take that threshold");
  }
}

Roster::Roster(const v1::Hello& first)
    : terms_(first),
      async_(first.mode() == "async"),
      compression_(CompressionOf(first)),
      store_(fmt::format("store {} of job {}", Quote(first.name()), Quote(first.job()))),
      server_("server " +
              Printable(first.servers(static_cast<int>(first.server_index())).address())),
      seats_(first.world_size()) {}

void Roster::CheckTerms(const v1::Hello& hello) const {
  const auto refuse = [&](const std::string& first, const std::string& other) {
    throw MakeError(ErrorCode::kFailedPrecondition,
                    "ranks disagree about {}: rank {} has {}, but rank {} has {}. Create it alike "
                    "on every rank, and give each job its own name.",
                    store_, terms_.rank(), first, hello.rank(), other);
  };
  if (hello.world_size() != terms_.world_size()) {
    refuse(fmt::format("world size {}", terms_.world_size()),
           fmt::format("world size {}", hello.world_size()));
  }
  if (DescribeMode(hello) != DescribeMode(terms_)) {
    refuse(DescribeMode(terms_), DescribeMode(hello));
  }
  if (const std::string other = CompressionOf(hello).Describe(); other != compression_.Describe()) {
    refuse(compression_.Describe(), other);
  }
  constexpr auto kInstance = &v1::Hello::Server::instance;
  if (!std::ranges::equal(hello.servers(), terms_.servers(), {}, kInstance, kInstance)) {
    refuse(DescribeServers(terms_), DescribeServers(hello));
  }
}

void Roster::Seat(const v1::Hello& hello, const std::shared_ptr<Peer>& peer) {
  CheckTerms(hello);
  Place& seat = seats_[hello.rank()];
  if (seat.taken) {
    throw MakeError(ErrorCode::kAlreadyExists,
                    "two workers joined {} as rank {}, from {} and {}. Give each worker its own "
                    "rank, and each job its own name with job= or GRADKV_JOB.",
                    store_, hello.rank(), seat.address, peer->address());
  }
  seat.taken = true;
  seat.peer = peer;
  seat.address = peer->address();
  seat.host = hello.host();
  if (++seated_ == size()) FormSources();
}

void Roster::FormSources() {
  std::map<std::string_view, int> by_host;
  for (int rank = 0; rank < size(); ++rank) {
    Place& seat = seats_[rank];
    const int next = static_cast<int>(sources_.size());
    seat.source = seat.host.empty() ? next : by_host.emplace(seat.host, next).first->second;
    if (seat.source == next) sources_.emplace_back();
    sources_[seat.source].push_back(rank);
  }
}

void Roster::Unseat(int rank) {
  seats_[rank].left = true;
  int nobody = -1;
  leaver_.compare_exchange_strong(nobody, rank);
  ++departures_;
  if (const auto peer = seats_[rank].peer.lock()) peer->End(std::nullopt);
}

std::vector<int> Roster::Absent() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (!seats_[rank].taken) ranks.push_back(rank);
  }
  return ranks;
}

std::optional<int> Roster::leaver() const {
  const int rank = leaver_;
  return rank < 0 ? std::nullopt : std::optional(rank);
}

Error Roster::NoRoomFor(std::string_view what) const {
  return MakeError(ErrorCode::kResourceExhausted,
                   "{} has no room for {}. Raise its --memory-limit, or use more servers.", server_,
                   what);
}

void Roster::Send(int rank, const v1::ServerMessage& message,
                  std::span<const wire::Piece> payload) {
  const auto peer = seats_[rank].peer.lock();
  if (!peer) return;
  for (const wire::Piece& piece : payload) sent_bytes_ += piece.bytes.size();
  peer->Send(message, payload);
}

void Roster::SendToAll(const v1::ServerMessage& message, std::span<const wire::Piece> payload) {
  for (int rank = 0; rank < size(); ++rank) Send(rank, message, payload);
}

void Roster::EndAll(const Error& failure) const {
  for (const Place& seat : seats_) {
    if (const auto peer = seat.peer.lock()) peer->End(failure);
  }
}

void Roster::CheckReading(int rank, std::size_t chunks) const {
  const auto peer = seats_[rank].peer.lock();
  const Peer::Backlog backlog = peer ? peer->backlog() : Peer::Backlog();
  if (backlog.items <= (2 * chunks) + kSpareItems &&
      backlog.bytes <= wire::kMaxGatherBytes + wire::kMaxMessageBytes)
    return;
  throw MakeError(ErrorCode::kResourceExhausted,
                  "rank {} does not read what {} sends it. See its log, then restart the job.",
                  rank, server_);
}

void Roster::Describe(v1::StatusReply::Job& job) const {
  job.set_job(Printable(terms_.job()));
  job.set_name(Printable(terms_.name()));
  job.set_running(full());
  job.set_mode(terms_.mode());
  if (terms_.has_staleness()) job.set_staleness(terms_.staleness());
  job.set_world_size(terms_.world_size());
  job.set_sources(static_cast<std::uint32_t>(sources_.size()));
  job.set_server_index(terms_.server_index());
  job.set_num_servers(terms_.servers_size());
  job.set_received_bytes(received_bytes_);
  job.set_sent_bytes(sent_bytes_);
  for (int rank = 0; rank < size(); ++rank) {
    if (!seats_[rank].taken) continue;
    v1::StatusReply::Worker& worker = *job.add_workers();
    worker.set_rank(rank);
    worker.set_address(seats_[rank].address);
    worker.set_left(seats_[rank].left);
  }
}

}  // namespace gradkv::server
