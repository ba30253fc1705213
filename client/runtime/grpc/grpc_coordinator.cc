#include "client/runtime/grpc/grpc_coordinator.h"

#include <algorithm>
#include <array>
#include <utility>

#include "proto/contract.h"
#include "proto/convert.h"

namespace gradkv {

GrpcCoordinator::GrpcCoordinator(const StoreOptions& options, std::vector<Endpoint> endpoints)
    : rank_(options.rank.value_or(0)),
      size_(options.world_size.value_or(1)),
      elastic_(options.min_workers.has_value()),
      servers_(options, std::move(endpoints)),
      source_(servers_.source()),
      group_(JoinHost(options)),
      mail_(rank_, servers_, *group_),
      sits_out_(elastic_ && servers_.joining()),
      stalls_(static_cast<std::size_t>(servers_.size())) {
  for (int rank = 0; !sits_out_ && rank < size_; ++rank) view_.members.push_back(rank);
  servers_.Listen({std::bind_front(&GrpcCoordinator::OnMessage, this),
                   [this](const Error& cause) { group_->Fail(cause); }});
}

GrpcCoordinator::~GrpcCoordinator() {
  stays_ = false;
  GrpcCoordinator::Leave();
}

std::unique_ptr<ShmCoordinator> GrpcCoordinator::JoinHost(const StoreOptions& options) try {
  StoreOptions here = options;
  here.rank = static_cast<int>(std::ranges::find(source_, rank_) - source_.begin());
  here.world_size = static_cast<int>(source_.size());
  here.name = fmt::format("{:x}/{}", servers_.attempt(), source_.front());
  here.interrupted = [this, &options] {
    return servers_.failure() || (options.interrupted && options.interrupted());
  };
  return std::make_unique<ShmCoordinator>(here, "distributed", source_);
} catch (const Error& error) {
  servers_.Fail(MakeError(error.code(),
                          "among {}, which sum on one host: {} host_sum=False does "
                          "without that.",
                          NameRanks(source_), error.what()));
  throw servers_.failure().value_or(error);
}

void GrpcCoordinator::OnMessage(int server, v1::ServerMessage message, wire::Payload payload) {
  if (message.has_post()) return mail_.OnPiece(message.post(), payload);
  bool wakes = false;
  if (const std::scoped_lock lock(mu_); message.has_results()) {
    results_.push_back({server, std::move(message), std::move(payload)});
    wakes = true;
  } else if (message.has_reply()) {
    wakes = OnReply(server, message.reply(), std::move(payload));
  } else if (message.has_gathered() && server == 0) {
    wakes = OnGathered(message.gathered(), payload);
  } else if (message.has_stalls()) {
    OnStalls(server, message.stalls());
  } else if (message.has_sweep()) {
    sweep_ = message.sweep().number();
  } else {
    throw wire::Malformed("it is of an unexpected kind");
  }
  if (wakes) group_->Notify(group_->rank());
}

v1::WorkerMessage GrpcCoordinator::Book(const std::shared_ptr<Ticket>& ticket,
                                        v1::Request request) {
  request.set_id(next_request_++);
  tickets_.emplace(request.id(), ticket);
  v1::WorkerMessage message;
  *message.mutable_request() = std::move(request);
  return message;
}

std::shared_ptr<const GrpcCoordinator::Ticket> GrpcCoordinator::Ask(
    int server, v1::Request request, std::vector<wire::Piece> payload) {
  const auto ticket = std::make_shared<Ticket>(server);
  std::unique_lock lock(mu_);
  const v1::WorkerMessage message = Book(ticket, std::move(request));
  lock.unlock();
  servers_.link(server).Send(message, std::move(payload));
  return ticket;
}

Session::Goal GrpcCoordinator::AnswerTo(const Ticket& ticket, std::string_view call) {
  return {[&ticket] { return ticket.answered.load(); },
          [this, &ticket, call] {
            return std::vector<Stall>{
                {std::string(call), {}, servers_.Name(std::array{ticket.server})}};
          }};
}

bool GrpcCoordinator::OnReply(int server, const v1::Reply& reply, wire::Payload payload) {
  const auto node = tickets_.extract(reply.id());
  if (!node || node.mapped()->server != server) throw wire::Malformed("nobody asked for it");
  Ticket& ticket = *node.mapped();
  if (reply.has_refusal()) ticket.refusal = wire::Decode(reply.refusal());
  for (const v1::Norms& each : reply.norms()) {
    ticket.norms.push_back({each.magnitudes(), each.squares(), each.largest()});
  }
  for (const v1::Progress& each : reply.progress()) {
    ticket.progress.push_back({each.steps(), each.written()});
  }
  ticket.payload = std::move(payload);
  ticket.answered = true;
  return ticket.notifies;
}

std::optional<GrpcCoordinator::Arrival> GrpcCoordinator::TakeResults() {
  const std::scoped_lock lock(mu_);
  if (results_.empty()) return std::nullopt;
  Arrival first = std::move(results_.front());
  results_.pop_front();
  return first;
}

void GrpcCoordinator::Publish(std::uint64_t number, std::string_view call,
                              std::string_view message) {
  {
    const std::scoped_lock lock(mu_);
    published_ = number;
    if (sits_out_) {
      by_rank_.assign(static_cast<std::size_t>(size_), messages_ = message);
      ++gathered_;
      return;
    }
  }
  v1::WorkerMessage piece;
  piece.mutable_gather()->set_admits(admits_.exchange(false));
  piece.mutable_gather()->set_number(number);
  piece.mutable_gather()->set_call(std::string(call));
  do {
    const std::string_view part = message.substr(0, wire::kMaxPayloadBytes);
    message.remove_prefix(part.size());
    piece.mutable_gather()->set_more(!message.empty());
    servers_.link(0).Send(piece, {wire::Piece::Owning(std::string(part))});
  } while (!message.empty());
}

bool GrpcCoordinator::OnGathered(const v1::Gathered& piece, wire::Payload& payload) {
  payload.AppendTo(gathering_, payload.left());
  if (published_ == gathered_ || gathering_.size() > wire::kMaxGatherBytes) {
    throw wire::Malformed("nobody asked for it");
  }
  if (piece.sizes().empty()) return false;
  messages_ = std::exchange(gathering_, {});
  by_rank_.clear();
  std::string_view rest = messages_;
  for (const std::uint64_t size : piece.sizes()) {
    if (size > rest.size()) break;
    by_rank_.push_back(rest.substr(0, size));
    rest.remove_prefix(size);
  }
  if (piece.sizes_size() != size_ || std::ssize(by_rank_) != size_ || !rest.empty()) {
    throw wire::Malformed("its sizes do not add up");
  }
  if (elastic_) FollowMembers(piece);
  ++gathered_;
  return true;
}

void GrpcCoordinator::FollowMembers(const v1::Gathered& last) {
  const auto is_rank = [this](std::uint32_t rank) { return std::cmp_less(rank, size_); };
  if (last.members().empty() || !std::ranges::all_of(last.members(), is_rank) ||
      !std::ranges::all_of(last.joiners(), is_rank) || !std::ranges::is_sorted(last.members())) {
    throw wire::Malformed("its members are not ranks in order");
  }
  leader_ = static_cast<int>(last.members(0));
  for (int rank = 0; rank < size_; ++rank) {
    if (!std::ranges::binary_search(last.members(), static_cast<std::uint32_t>(rank)))
      by_rank_[rank] = by_rank_[leader_];
  }
  view_ = {{last.members().begin(), last.members().end()},
           {last.joiners().begin(), last.joiners().end()},
           last.wants_admission()};
  view_.members.insert(view_.members.end(), view_.joiners.begin(), view_.joiners.end());
  std::ranges::sort(view_.members);
}

GrpcCoordinator::View GrpcCoordinator::view() const {
  const std::scoped_lock lock(mu_);
  return view_;
}

std::string_view GrpcCoordinator::Read(int rank, std::uint64_t /*number*/) const {
  return by_rank_[rank];
}

std::size_t GrpcCoordinator::best_message_bytes() const { return wire::kMaxPayloadBytes; }

void GrpcCoordinator::OnStalls(int server, const v1::Stalls& stalls) {
  Stalls& known = stalls_[server] = {};
  for (const v1::Stalls::Stall& stall : stalls.stalls()) {
    std::vector<int> ranks(stall.missing().begin(), stall.missing().end());
    if (stall.gather() > 0) known.by_gather[stall.gather()] = NameRanks(ranks);
    for (const KeyId key : stall.row_keys()) known.by_rows[key] = NameRanks(ranks);
    // A server knows only that a host is late. This one's own descriptors say which of its ranks
    // is.
    std::erase_if(ranks, [this](int rank) { return std::ranges::binary_search(source_, rank); });
    const std::string names = ranks.empty() ? "" : NameRanks(ranks);
    for (int i = 0; i < std::min(stall.keys_size(), stall.rounds_size()); ++i) {
      known.by_round[{stall.keys(i), stall.rounds(i)}] = names;
    }
  }
}

std::optional<std::string> GrpcCoordinator::Stragglers(int server, KeyId key,
                                                       std::uint64_t round) const {
  const std::scoped_lock lock(mu_);
  const auto found = stalls_[server].by_round.find({key, round});
  if (found == stalls_[server].by_round.end()) return std::nullopt;
  return found->second;
}

std::optional<std::string> GrpcCoordinator::RowStragglers(int server, KeyId key) const {
  const std::scoped_lock lock(mu_);
  const auto found = stalls_[server].by_rows.find(key);
  if (found == stalls_[server].by_rows.end()) return std::nullopt;
  return found->second;
}

Stall GrpcCoordinator::ExplainUnpublished(std::uint64_t number) const {
  const std::scoped_lock lock(mu_);
  const auto found = stalls_[0].by_gather.find(elastic_ ? 1 : number);
  const bool known = found != stalls_[0].by_gather.end();
  return {{}, {}, known ? found->second : servers_.Name(std::array{0})};
}

void GrpcCoordinator::ReportBlocked(std::uint32_t seen, std::string_view waits_for) {
  if (elastic_) return;  // Only gathers wait, so there is no deadlock.
  const std::scoped_lock lock(mu_);
  if (!probe_ || probe_->seen != seen || probe_->sweep != sweep_) {
    Probe& probe = probe_.emplace(Probe{seen, sweep_, {}});
    v1::Request ping;
    ping.mutable_ping();
    for (int server = 0; server < servers_.size(); ++server) {
      const auto ticket = std::make_shared<Ticket>(server, /*notifies=*/false);
      servers_.link(server).SendBehind(Book(ticket, ping));
      probe.pings.push_back(ticket);
    }
    return;
  }
  const auto answered = [](const auto& ticket) { return ticket->answered.load(); };
  if (!std::ranges::all_of(probe_->pings, answered) || group_->wakeups() != seen ||
      std::exchange(probe_->reported, true)) {
    return;
  }
  v1::WorkerMessage message;
  message.mutable_blocked()->set_sweep(sweep_);
  message.mutable_blocked()->set_wakeups(seen);
  message.mutable_blocked()->set_waits_for(std::string(waits_for));
  servers_.link(0).Send(message, {});
}

// Another worker of this host may have failed the group first.
void GrpcCoordinator::Fail(const Error& cause) {
  group_->Fail(cause);
  servers_.Fail(group_->failure());
}

void GrpcCoordinator::Halt() noexcept {
  servers_.Fail(group_->failure());
  servers_.Leave();
}

void GrpcCoordinator::Leave() {
  if (group_->failed()) servers_.Fail(group_->failure());
  group_->Leave();
  stays_ && !group_->failed() ? servers_.Depart() : servers_.Leave();
}

void GrpcCoordinator::NoteDeparture(int rank) {
  const std::scoped_lock lock(mu_);
  departed_.insert(std::ranges::lower_bound(departed_, rank), rank);
}

std::vector<int> GrpcCoordinator::Departed() const {
  const std::scoped_lock lock(mu_);
  return departed_.empty() ? group_->Departed() : departed_;
}

}  // namespace gradkv
