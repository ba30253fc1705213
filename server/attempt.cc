#include "server/attempt.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "common/core/log.h"
#include "common/core/text.h"
#include "common/trace/trace.h"
#include "proto/contract.h"
#include "proto/convert.h"

namespace gradkv::server {
namespace {

using v1::Request;
using v1::WorkerMessage;
using wire::Malformed;

// Ranks in step are not worth a message.
constexpr std::chrono::milliseconds kStalledAfter{200};
constexpr std::size_t kMostStalls = 64;
constexpr std::size_t kMostStallWork = std::size_t{1} << 20;  // Keys times ranks.
constexpr std::size_t kMostWaitsInStatus = 16;

double SecondsSince(Clock::time_point then) {
  return std::chrono::duration<double>(Clock::now() - then).count();
}

}  // namespace

Attempt::Attempt(std::uint64_t id, const v1::Hello& first, std::shared_ptr<Budget> budget,
                 bool in_worker)
    : id_(id),
      members_(std::make_shared<Membership>(first, in_worker)),
      keys_(std::move(budget), members_),
      all_gather_(*members_) {}

Attempt::Admission Attempt::Join(const v1::Hello& hello, const std::shared_ptr<Peer>& peer) {
  const auto rank = static_cast<int>(hello.rank());
  const bool elastic = members_->elastic() && rank < members_->size();
  std::unique_lock<std::mutex> stream;  // So the rank's last stream has no message under way.
  if (elastic) stream = std::unique_lock(members_->stream(rank).mu);
  const std::scoped_lock lock(mu_);
  if (over_) return Admission::kOver;
  const bool late = members_->full() || (elastic && !members_->decides());
  if (late && (!elastic || (members_->decides() && members_->is_taken(rank))))
    return Admission::kRunning;
  try {
    members_->Admit(hello, peer);
    announced_.clear();
    if (late) WelcomeAlone(rank);
    if (!late && members_->full()) Welcome();
  } catch (const Error& error) {
    if (!late) FailLocked(error);
    peer->End(error);
  }
  return Admission::kAdmitted;
}

// A worker's log has its own errors, and needs no account of its server.
void Attempt::Note(spdlog::level::level_enum level, std::string_view event) const {
  Log().log(members_->in_worker() ? spdlog::level::debug : level, "{} has {}", members_->store(),
            event);
}

void Attempt::Welcome() {
  Note(spdlog::level::info, fmt::format("started, with {} worker{}", members_->size(),
                                        members_->size() == 1 ? "" : "s"));
  for (const std::vector<int>& source : members_->sources()) {
    v1::ServerMessage message;
    message.mutable_welcome()->set_attempt(id_);
    message.mutable_welcome()->mutable_source()->Assign(source.begin(), source.end());
    for (const int rank : source) members_->Send(rank, message);
  }
}

void Attempt::WelcomeAlone(int rank) {
  v1::ServerMessage message;
  message.mutable_welcome()->set_attempt(id_);
  message.mutable_welcome()->add_source(rank);
  message.mutable_welcome()->set_joining(!members_->is_member(rank));
  members_->Send(rank, message);
}

std::unique_lock<std::mutex> Attempt::LockRunning() {
  std::unique_lock lock(mu_);
  if (over_ || !members_->full()) throw Malformed("it came before the Welcome");
  return lock;
}

void Attempt::Handle(int rank, const Peer& from, const WorkerMessage& message,
                     wire::Payload& payload) try {
  members_->CountReceived(payload.left());
  std::unique_lock<std::mutex> stream;
  if (members_->elastic()) {
    stream = std::unique_lock(members_->stream(rank).mu);
    if (members_->stream(rank).peer != &from) return;
    if (message.has_commit()) return HandleCommit(rank, message.commit());
    if (message.has_failure() || message.has_goodbye()) {
      const std::scoped_lock lock(mu_);
      if (message.has_goodbye()) return Drop(rank, from, "left", std::nullopt);
      return Drop(rank, from, "failed", wire::Decode(message.failure()));
    }
  }
  if (message.has_failure()) return Fail(wire::Decode(message.failure()));
  members_->CheckReading(rank, keys_.num_chunks());
  if (message.has_parts()) {
    HandleParts(rank, message.parts(), payload);
  } else if (message.has_request()) {
    HandleRequest(rank, message.request(), payload);
  } else if (message.has_post() && members_->in_worker()) {
    HandlePost(rank, message.post(), payload);
  } else if (const auto lock = LockRunning(); message.has_gather()) {
    all_gather_.Take(rank, message.gather(), payload);
    if (members_->any_left()) RefuseAbandonedGather();
  } else if (message.has_blocked()) {
    if (const v1::Blocked& blocked = message.blocked(); blocked.sweep() == deadlock_.sweep()) {
      deadlock_.Report(rank, blocked.wakeups(), Printable(blocked.waits_for().substr(0, 512)));
      EndSweep();
    }
  } else if (message.has_goodbye()) {
    Goodbye(rank, message.goodbye().stays() && members_->in_worker());
  } else {
    throw Malformed("it is of an unknown kind, or a second Hello");
  }
  payload.ExpectEnd();
} catch (const std::exception& problem) {
  Blame(rank, from, problem);
}

void Attempt::HandleCommit(int rank, const v1::Commit& commit) {
  const auto& ranks = commit.contributors();
  if (std::ranges::adjacent_find(ranks, std::greater_equal()) != ranks.end() ||
      (!ranks.empty() && std::cmp_greater_equal(*ranks.rbegin(), members_->size()))) {
    throw Malformed("its contributors are not ranks in order");
  }
  members_->stream(rank).commit = commit;
}

void Attempt::Drop(int rank, const Peer& from, const char* what,
                   const std::optional<Error>& cause) {
  if (over_ || members_->stream(rank).peer != &from) return;
  members_->Drop(rank, what, cause);
  if (members_->CountMembers() > 0) return all_gather_.Forget(rank);
  if (cause) return FailLocked(*cause);
  Note(spdlog::level::info, "finished");
  members_->EndAll(MakeError(ErrorCode::kAborted, "{} finished before this worker could join it.",
                             members_->store()));
  End();
}

void Attempt::HandleParts(int rank, const v1::Parts& parts, wire::Payload& payload) {
  if (std::max(parts.parts_size(), parts.optimizers_size()) > wire::kMaxPartsPerMessage) {
    throw Malformed("it has over {} parts or optimizers", wire::kMaxPartsPerMessage);
  }
  std::vector<Optimizer> optimizers;
  for (const v1::Optimizer& each : parts.optimizers()) optimizers.push_back(wire::Decode(each));
  std::vector<std::shared_ptr<ServedKey>> keys;
  if (const auto lock = LockRunning()) {
    for (const v1::Part& part : parts.parts()) keys.push_back(keys_.Find(part.key()));
  }

  Answers answers;
  std::optional<trace::Batch> batch(std::in_place);
  for (int i = 0; i < parts.parts_size(); ++i) {
    keys[i]->Take(rank, parts.parts(i), optimizers, payload, answers);
    if (members_->any_left() && !members_->async()) RefuseIfAbandoned(keys[i]->Waiting());
  }
  batch.reset();
  payload.ExpectEnd();
  Deliver(std::move(answers));
}

// Small results share a message.
void Attempt::Deliver(Answers answers) {
  std::ranges::stable_sort(answers, {}, &Answer::rank);
  for (auto next = answers.begin(); next != answers.end();) {
    const int rank = next->rank;
    v1::ServerMessage message;
    std::vector<wire::Piece> payload;
    for (std::size_t bytes = 0;
         next != answers.end() && next->rank == rank && bytes < wire::kMaxPayloadBytes &&
         std::ssize(payload) < wire::kMaxPartsPerMessage;
         ++next) {
      v1::Result& result = *message.mutable_results()->add_results();
      result.set_kind(next->kind);
      result.set_key(next->key);
      result.set_chunk(next->chunk);
      result.set_placed(next->placed);
      bytes += payload.emplace_back(std::move(next->value)).bytes.size();
    }
    members_->Send(rank, message, payload);
  }
}

void Attempt::HandleRequest(int rank, const Request& request, wire::Payload& payload) {
  if (request.has_push_rows()) return HandlePushRows(rank, request, payload);
  if (request.has_pull_rows() || request.has_measure() || request.has_inspect()) {
    return HandleRead(rank, request);
  }
  if (rank != 0 && !members_->elastic() && !request.has_ping() && !request.has_extend_rule()) {
    throw Malformed("only rank 0 may make that request");
  }
  v1::ServerMessage message;
  message.mutable_reply()->set_id(request.id());
  try {
    if (request.has_fill()) {
      HandleFill(request.fill(), payload);
    } else if (const auto lock = LockRunning(); request.has_add_keys()) {
      keys_.Add(request.add_keys());
    } else if (request.has_reset_rule()) {
      keys_.ResetRule(request.reset_rule());
    } else if (request.has_extend_rule()) {
      keys_.ExtendRule(request.extend_rule());
    } else if (request.has_conclude()) {
      keys_.Conclude(request.conclude().commit());
    } else if (!request.has_ping()) {
      throw Malformed("it is a request of an unknown kind");
    }
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kResourceExhausted) throw;
    *message.mutable_reply()->mutable_refusal() = wire::Encode(error);
  }
  members_->Send(rank, message);
}

void Attempt::HandlePost(int rank, const v1::Post& post, wire::Payload& payload) {
  LockRunning().unlock();
  v1::ServerMessage message;
  (*message.mutable_post() = post).clear_to();
  message.mutable_post()->set_from(rank);
  std::string text;
  payload.AppendTo(text, payload.left());
  const wire::Piece piece = wire::Piece::Owning(std::move(text));
  for (const std::uint32_t to : post.to()) {
    if (std::cmp_greater_equal(to, members_->size())) throw Malformed("there is no rank {}", to);
    members_->Send(static_cast<int>(to), message, {&piece, 1});
  }
}

void Attempt::HandleFill(const v1::Fill& fill, wire::Payload& payload) {
  std::vector<std::shared_ptr<ServedKey>> keys;
  if (const auto lock = LockRunning()) {
    for (const v1::Fill::Chunk& chunk : fill.chunks()) keys.push_back(keys_.Find(chunk.key()));
  }
  for (int i = 0; i < fill.chunks_size(); ++i) {
    const v1::Fill::Chunk& chunk = fill.chunks(i);
    if (fill.has_initializer()) {
      keys[i]->Fill(chunk.chunk(), wire::Decode(fill.initializer()), chunk.first_element(),
                    chunk.dealt_rows());
    } else {
      keys[i]->Fill(chunk.chunk(), payload);
    }
  }
}

std::shared_ptr<ServedKey> Attempt::FindKey(std::uint32_t id) {
  const auto lock = LockRunning();
  return keys_.Find(id);
}

void Attempt::HandlePushRows(int rank, const Request& request, wire::Payload& payload) {
  const std::shared_ptr<ServedKey> key = FindKey(request.push_rows().runs().key());
  Acknowledge(key->rows().Push(rank, request.id(), request.push_rows(), payload));
  if (members_->any_left() && !members_->async()) RefuseIfAbandoned(key->Waiting());
}

void Attempt::Acknowledge(const std::vector<ServedRows::Done>& pushes) {
  for (const auto [rank, request] : pushes) {
    v1::ServerMessage message;
    message.mutable_reply()->set_id(request);
    members_->Send(rank, message);
  }
}

void Attempt::HandleRead(int rank, const Request& request) {
  v1::ServerMessage message;
  v1::Reply& reply = *message.mutable_reply();
  reply.set_id(request.id());
  std::string values;
  if (request.has_pull_rows()) {
    values = FindKey(request.pull_rows().key())->rows().Pull(request.pull_rows());
  }
  std::set<std::uint32_t> named;
  const auto find_once = [&](std::uint32_t id) {
    if (!named.insert(id).second) throw Malformed("it asks about key {} twice", id);
    return FindKey(id);
  };
  for (const std::uint32_t id : request.measure().keys()) {
    const Norms norms = find_once(id)->AverageNorms();
    v1::Norms& told = *reply.add_norms();
    told.set_magnitudes(norms.magnitudes);
    told.set_squares(norms.squares);
    told.set_largest(norms.largest);
  }
  for (const std::uint32_t id : request.inspect().keys()) {
    const KeyProgress progress = find_once(id)->Progress();
    v1::Progress& told = *reply.add_progress();
    told.set_steps(progress.steps);
    told.set_written(static_cast<std::uint32_t>(progress.written.to_ulong()));
  }
  members_->Send(rank, message, std::array{wire::Piece::Owning(std::move(values))});
}

// A worker leaves only once its own rounds have closed, so in sync mode no other ever will.
void Attempt::Goodbye(int rank, bool stays) {
  members_->Remove(rank, stays);
  if (members_->remaining() == 0) {
    Note(spdlog::level::info, "finished");
    members_->EndAll(std::nullopt);
    return End();
  }
  RefuseAbandonedGather();
  Answers answers;
  for (const auto& [id, key] : keys_.all()) {
    members_->async() ? key->Release(answers) : RefuseIfAbandoned(key->Waiting());
    Acknowledge(key->rows().Release());
  }
  Deliver(std::move(answers));
  deadlock_.Forget(rank);
  EndSweep();
}

void Attempt::EndSweep() {
  if (!deadlock_.EndSweep(members_->remaining())) return;
  v1::ServerMessage message;
  message.mutable_sweep()->set_number(deadlock_.sweep());
  members_->SendToAll(message);
}

void Attempt::RefuseIfAbandoned(const std::optional<Wait>& wait) const {
  if (!wait) return;
  const auto has_left = [this](int rank) { return members_->left(rank); };
  if (auto error = FindDeparture(wait->waiter, wait->what, wait->missing, has_left))
    throw Error(*error);
}

// A rank that arrived and then left has done its part, and needs nobody.
void Attempt::RefuseAbandonedGather() const {
  const std::optional<Wait> wait = all_gather_.Waiting();
  if (wait && !members_->left(wait->waiter)) RefuseIfAbandoned(wait);
}

void Attempt::Lose(int rank, const Peer& from) {
  const std::scoped_lock lock(mu_);
  if (rank >= members_->size() || (members_->left(rank) && !members_->stays(rank))) return;
  const std::string& address = members_->address(rank);
  const Error cause =
      MakeError(ErrorCode::kUnavailable,
                "rank {} died, froze or was cut off: its connection from {} to {} ended "
                "without closing the store. See its log, or its kernel's for an "
                "out-of-memory kill, then restart the job.",
                rank, address.substr(0, address.rfind(':')), members_->server());
  members_->elastic() ? Drop(rank, from, "was lost", cause) : FailLocked(cause);
}

void Attempt::Blame(int rank, const Peer& from, const std::exception& problem) {
  const auto* const error = dynamic_cast<const Error*>(&problem);
  if (error == nullptr) {
    Fail(MakeError(ErrorCode::kInternal, "{} failed on a message from rank {}: {}.",
                   members_->server(), rank, problem.what()));
  } else if (error->code() == ErrorCode::kInvalidArgument) {
    const Error cause =
        MakeError(error->code(),
                  "{} got a malformed message from rank {}: {}. Install the same version of "
                  "gradkv everywhere.",
                  members_->server(), rank, error->what());
    const std::scoped_lock lock(mu_);
    members_->elastic() ? Drop(rank, from, "failed", cause) : FailLocked(cause);
  } else {
    Fail(*error);
  }
}

void Attempt::Stop() {
  Fail(MakeError(ErrorCode::kUnavailable,
                 "{} was told to shut down. Start it again, then restart the job.",
                 members_->server()));
}

void Attempt::Fail(const Error& cause) {
  const std::scoped_lock lock(mu_);
  FailLocked(cause);
}

void Attempt::FailLocked(const Error& cause) {
  if (over_) return;
  Note(spdlog::level::warn, fmt::format("failed: {}", cause.what()));
  failure_ = cause;
  End();
  members_->EndAll(cause);
}

// A key's memory goes once gRPC has let go of the values that it was sending.
void Attempt::End() {
  keys_.Clear();
  all_gather_.Clear();
  over_ = true;
}

std::optional<Error> Attempt::failure() const {
  const std::scoped_lock lock(mu_);
  return failure_;
}

std::vector<Wait> Attempt::Waits(std::size_t most, Clock::time_point begun_by) const {
  if (!members_->full()) return {{"join", 0, members_->Absent(), started_}};
  std::vector<std::pair<Clock::time_point, ServedKey*>> open;
  for (const auto& [id, key] : keys_.all()) {
    const std::optional<Clock::time_point> since = key->waiting_since();
    if (since && *since <= begun_by) open.emplace_back(*since, key.get());
  }
  std::ranges::stable_sort(open, {}, [](const auto& entry) { return entry.first; });
  std::vector<Wait> waits;
  if (std::optional<Wait> wait = all_gather_.Waiting(); wait && wait->since <= begun_by) {
    waits.push_back(std::move(*wait));
  }
  for (std::size_t i = 0; i < open.size() && waits.size() < most; ++i) {
    if (std::optional<Wait> wait = open[i].second->Waiting()) waits.push_back(std::move(*wait));
  }
  std::ranges::stable_sort(waits, {}, &Wait::since);
  return waits;
}

void Attempt::AnnounceStalls() try {
  const std::scoped_lock lock(mu_);
  const Clock::time_point start = Clock::now();
  if (start < next_announcement_) return;
  v1::ServerMessage message;
  v1::Stalls& stalls = *message.mutable_stalls();
  std::map<std::vector<int>, v1::Stalls::Stall*> by_missing;
  for (const Wait& wait : Waits(kMostStallWork / members_->size(), start - kStalledAfter)) {
    if (by_missing.size() == kMostStalls && !by_missing.contains(wait.missing)) continue;
    v1::Stalls::Stall*& stall = by_missing[wait.missing];
    if (stall == nullptr) {
      stall = stalls.add_stalls();
      stall->mutable_missing()->Assign(wait.missing.begin(), wait.missing.end());
    }
    if (wait.key && wait.rows) {
      stall->add_row_keys(*wait.key);
    } else if (wait.key) {
      stall->add_keys(*wait.key);
      stall->add_rounds(wait.number);
    } else {
      stall->set_gather(members_->elastic() ? 1 : wait.number);
    }
  }
  next_announcement_ = start + (50 * (Clock::now() - start));  // So it takes 2% of a core at most.
  if (std::string now = stalls.SerializeAsString(); now != announced_) {
    announced_ = std::move(now);
    members_->SendToAll(message);
    for (int rank = 0; rank < members_->size(); ++rank)
      members_->CheckReading(rank, keys_.num_chunks());
  }
} catch (const Error& error) {
  Fail(error);
}

v1::StatusReply::Job Attempt::Describe() const {
  const std::scoped_lock lock(mu_);
  v1::StatusReply::Job job;
  members_->Describe(job);
  job.set_attempt(id_);
  job.set_age_seconds(SecondsSince(started_));
  job.set_keys(static_cast<std::uint32_t>(keys_.all().size()));
  for (const auto& [id, key] : keys_.all()) {
    job.set_rounds(std::max(job.rounds(), key->rounds()));
    job.set_max_staleness(std::max(job.max_staleness(), key->max_staleness()));
  }
  for (const Wait& wait : Waits(kMostWaitsInStatus, Clock::now())) {
    v1::StatusReply::Wait& shown = *job.add_waits();
    shown.set_what(wait.what);
    shown.mutable_missing()->Assign(wait.missing.begin(), wait.missing.end());
    shown.set_seconds(SecondsSince(wait.since));
  }
  return job;
}

}  // namespace gradkv::server
