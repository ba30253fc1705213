#include "server/coordinator/membership.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <map>

#include "common/core/limits.h"
#include "common/core/log.h"
#include "common/core/text.h"
#include "common/trace/trace.h"
#include "proto/contract.h"

namespace gradkv::server {
namespace {

constexpr std::size_t kSpareItems = 1024;  // For replies and notices.
constexpr std::size_t kChangesKept = 32;

std::string DescribeMode(const v1::Hello& hello) {
  if (hello.has_staleness()) return fmt::format("staleness {}", hello.staleness());
  if (hello.min_workers() > 0) return fmt::format("min_workers {}", hello.min_workers());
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

void Membership::Check(const v1::Hello& hello) {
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
  if (hello.min_workers() > (async || !hello.host().empty() ? 0 : hello.world_size())) {
    throw wire::Malformed("its min_workers does not fit its mode, host or world_size");
  }
  std::size_t longest = std::max({hello.job().size(), hello.name().size(), hello.host().size()});
  for (const auto& server : hello.servers()) longest = std::max(longest, server.address().size());
  if (longest > 2 * kMaxNameBytes) throw wire::Malformed("it has a name of {} bytes", longest);
  try {
    CompressionOf(hello);
  } catch (const Error&) {
    throw wire::Malformed("its compression is unknown, or does not take that threshold");
  }
}

Membership::Membership(const v1::Hello& first, bool in_worker)
    : terms_(first),
      in_worker_(in_worker),
      async_(first.mode() == "async"),
      compression_(CompressionOf(first)),
      store_(fmt::format("store {} of job {}", Quote(first.name()), Quote(first.job()))),
      server_("server " +
              Printable(first.servers(static_cast<int>(first.server_index())).address())),
      by_rank_(first.world_size()) {}

void Membership::CheckTerms(const v1::Hello& hello) const {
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

void Membership::Admit(const v1::Hello& hello, const std::shared_ptr<Peer>& peer) {
  CheckTerms(hello);
  Member& member = by_rank_[hello.rank()];
  if (elastic() && !decides() && member.taken) {  // The first server has given that one up.
    Drop(static_cast<int>(hello.rank()), "was lost",
         MakeError(ErrorCode::kAborted, "another worker has taken rank {}.", hello.rank()));
  }
  if (member.taken) {
    throw MakeError(ErrorCode::kAlreadyExists,
                    "two workers joined {} as rank {}, from {} and {}. Give each worker its own "
                    "rank, and each job its own name with job= or GRADKV_JOB.",
                    store_, hello.rank(), member.address, peer->address());
  }
  member.taken = true;
  member.peer = peer;
  member.address = peer->address();
  member.host = hello.host();
  member.left = false;
  member.joining = full() && decides();
  member.stream.peer = peer.get();
  member.stream.commit.Clear();
  ++member.stream.number;
  if ((++admitted_ == size() || (elastic() && !decides())) && !full()) FormSources();
}

int Membership::CountMembers() const {
  return static_cast<int>(std::ranges::count_if(
      by_rank_, [](const Member& member) { return member.taken && !member.joining; }));
}

void Membership::Promote(int rank) {
  by_rank_[rank].joining = false;
  ++joins_;
  Note(rank, "joined");
}

void Membership::Drop(int rank, const char* what, const std::optional<Error>& cause) {
  Member& member = by_rank_[rank];
  if (full() && decides() && is_member(rank)) {
    ++drops_;
    Note(rank, what);
  }
  if (const auto peer = member.peer.lock()) peer->End(cause);
  member.taken = member.joining = false;
  member.left = full();
  member.stream.peer = nullptr;
  --admitted_;
}

void Membership::Note(int rank, const char* what) {
  if (changes_.size() == kChangesKept) changes_.pop_front();
  changes_.push_back({rank, what, Clock::now()});
  const std::string name = fmt::format("rank {}", rank);
  Log().info("{}: {} {}", store_, name, what);
  const trace::Span span(trace::Kind::kCall, {.key = name}, what);
}

void Membership::FormSources() {
  std::map<std::string_view, int> by_host;
  for (int rank = 0; rank < size(); ++rank) {
    Member& member = by_rank_[rank];
    const int next = static_cast<int>(sources_.size());
    member.source = member.host.empty() ? next : by_host.emplace(member.host, next).first->second;
    if (member.source == next) sources_.emplace_back();
    sources_[member.source].push_back(rank);
  }
}

void Membership::Remove(int rank, bool stays) {
  Member& member = by_rank_[rank];
  if (!member.left.exchange(true)) ++departures_;
  member.stays = stays;
  if (const auto peer = member.peer.lock(); peer && !stays) peer->End(std::nullopt);
}

std::vector<int> Membership::Absent() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (!by_rank_[rank].taken) ranks.push_back(rank);
  }
  return ranks;
}

Error Membership::NoRoomFor(std::string_view what) const {
  return MakeError(ErrorCode::kResourceExhausted, "{} has no room for {}. {}", server_, what,
                   in_worker_ ? "It runs in a worker, and takes its memory_limit, or else 80% of "
                                "that host's memory. Use more "
                                "hosts, or run gradkv-server on spare ones and set GRADKV_SERVERS."
                              : "Raise its --memory-limit, or use more servers.");
}

void Membership::Send(int rank, const v1::ServerMessage& message,
                      std::span<const wire::Piece> payload) {
  const auto peer = by_rank_[rank].peer.lock();
  if (!peer) return;
  for (const wire::Piece& piece : payload) sent_bytes_ += piece.bytes.size();
  peer->Send(message, payload);
}

void Membership::SendToAll(const v1::ServerMessage& message, std::span<const wire::Piece> payload) {
  for (int rank = 0; rank < size(); ++rank) {
    if (is_member(rank)) Send(rank, message, payload);
  }
}

void Membership::EndAll(const std::optional<Error>& failure) const {
  for (const Member& member : by_rank_) {
    if (const auto peer = member.peer.lock()) peer->End(failure);
  }
}

void Membership::CheckReading(int rank, std::size_t chunks) const {
  const auto peer = by_rank_[rank].peer.lock();
  const Peer::Backlog backlog = peer ? peer->backlog() : Peer::Backlog();
  if (backlog.items <= (2 * chunks) + kSpareItems &&
      backlog.bytes <= wire::kMaxGatherBytes + wire::kMaxMessageBytes)
    return;
  throw MakeError(ErrorCode::kResourceExhausted,
                  "rank {} does not read what {} sends it. See its log, then restart the job.",
                  rank, server_);
}

void Membership::Describe(v1::StatusReply::Job& job) const {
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
    if (!by_rank_[rank].taken && !by_rank_[rank].left) continue;
    v1::StatusReply::Worker& worker = *job.add_workers();
    worker.set_rank(rank);
    worker.set_address(by_rank_[rank].address);
    worker.set_left(by_rank_[rank].left);
    worker.set_joining(by_rank_[rank].joining);
  }
  job.set_min_workers(terms_.min_workers());
  job.set_departures(drops_);
  job.set_joins(joins_);
  for (const auto& [rank, what, when] : changes_) {
    v1::StatusReply::Change& change = *job.add_changes();
    change.set_rank(rank);
    change.set_what(what);
    change.set_seconds_ago(std::chrono::duration<double>(Clock::now() - when).count());
  }
}

}  // namespace gradkv::server
