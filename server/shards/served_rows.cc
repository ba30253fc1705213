#include "server/shards/served_rows.h"

#include <algorithm>
#include <utility>

#include "common/kernels/cpu/fused_pass.h"
#include "common/optim/optimizer.h"
#include "common/trace/trace.h"
#include "proto/contract.h"
#include "proto/convert.h"
#include "server/shards/scale.h"
#include "server/shards/served_key.h"

namespace gradkv::server {

using wire::Malformed;

Buffer ServedRows::Allocate(std::size_t bytes) {
  if (Buffer buffer = pool_.TryAllocate(bytes, Purpose::kStaging)) return buffer;
  throw members_.NoRoomFor(fmt::format("a round's rows of {}", Quote(key_.layout().name)));
}

// Returns their bytes.
std::size_t ServedRows::CheckRuns(const v1::Runs& runs) const {
  const ServedKey::Layout& layout = key_.layout();
  const std::size_t chunk = wire::ChunkElements(DTypeSize(layout.dtype));
  const Array array = wire::Decode(runs.array());
  if (array != Array::kValue && !IsTrainable(layout.dtype)) {
    throw Malformed("{} has no state", Quote(layout.name));
  }
  if (runs.begins_size() != runs.sizes_size()) throw Malformed("its runs are incomplete");
  std::size_t bytes = 0;
  for (int i = 0; i < runs.begins_size(); ++i) {
    const std::size_t begin = runs.begins(i);
    const std::size_t size = runs.sizes(i);
    if (size == 0 || begin >= layout.elements ||
        size > std::min(layout.elements - begin, chunk - (begin % chunk))) {
      throw Malformed("a run is not inside one chunk of {}", Quote(layout.name));
    }
    bytes += size * DTypeSize(DTypeOf(array, layout.dtype));
  }
  if (bytes > wire::kMaxPayloadBytes) throw Malformed("its runs have too many bytes");
  return bytes;
}

RowTerms ServedRows::TermsOf(const v1::PushRows& push) const {
  const Array array = wire::Decode(push.runs().array());
  if (array == Array::kAverage) throw Malformed("it writes the average");
  if (!push.has_optimizer()) {
    return {Sum{}, array, push.has_steps() ? std::optional(push.steps()) : std::nullopt};
  }
  if (array != Array::kValue) throw Malformed("it applies an optimizer to state");
  if (push.has_steps()) throw Malformed("it sets the step count and applies an optimizer");
  RowTerms terms{wire::Decode(push.optimizer())};
  terms.measures = push.measures();
  key_.CheckRule(terms.optimizer);
  return terms;
}

std::vector<ServedRows::Done> ServedRows::Push(int rank, std::uint64_t request,
                                               const v1::PushRows& push, wire::Payload& payload) {
  const std::size_t bytes = CheckRuns(push.runs());
  const RowTerms terms = TermsOf(push);
  const auto count = static_cast<std::size_t>(push.runs().begins_size());
  Piece piece{Allocate((count * sizeof(Span)) + bytes), count};
  for (int i = 0; i < push.runs().begins_size(); ++i) {
    piece.spans()[i] = {push.runs().begins(i), push.runs().sizes(i)};
  }
  payload.CopyTo(piece.data(), bytes);
  payload.ExpectEnd();

  const std::scoped_lock lock(mu_);
  if (pushes_.empty()) {
    records_ = Allocate(members_.size() * sizeof(LatestPush));
    pushes_.resize(static_cast<std::size_t>(members_.size()));
  }
  if (members_.elastic()) {
    StageOrCommit(rank, terms, std::move(piece), push.more());
    return {{rank, request}};
  }
  LatestPush& latest = pushes_[rank];
  if (latest.request || push.round() != latest.round + 1 ||
      (!latest.pieces.empty() && terms != latest.terms) || (push.more() && count == 0)) {
    throw Malformed("it pushes {} out of turn", DescribeRowRound(key_.layout().name, push.round()));
  }
  latest.terms = terms;
  latest.pieces.push_back(std::move(piece));
  if (push.more()) return {{rank, request}};

  ++latest.round;
  latest.request = request;
  last_push_ = Clock::now();
  ++open_pushes_;
  if (members_.async()) {
    Apply({&latest, 1}, terms);
    latest.pieces.clear();
  } else if (arrivals_.Arrive(latest.round, members_.size())) {
    for (int other = 1; other < members_.size(); ++other) {
      RequireSameTerms(key_.layout().name, latest.round, pushes_[0].terms, other,
                       pushes_[other].terms);
    }
    Apply(pushes_, terms);
    for (LatestPush& each : pushes_) each.pieces.clear();
  }
  std::vector<Done> done;
  Answer(done);
  return done;
}

void ServedRows::StageOrCommit(int rank, const RowTerms& terms, Piece piece, bool more) {
  const Membership::Stream& stream = members_.stream(rank);
  const v1::Commit& commit = stream.commit;
  if (commit.number() == 0) {
    LatestPush& latest = pushes_[rank];
    const bool goes_on = std::exchange(latest.begun_by, more ? stream.number : 0) == stream.number;
    if (!goes_on || terms != latest.terms) latest.pieces.clear();
    latest.terms = terms;
    latest.pieces.push_back(std::move(piece));
    return;
  }
  if (commit.number() <= committed_) return;
  const auto fits = [&](const LatestPush& push) {
    return push.terms.array() == terms.array() && push.begun_by == 0;
  };
  const auto theirs = [&](std::uint32_t other) -> LatestPush& { return pushes_[other]; };
  if (commit.contributors().empty() ? !fits(held_)
                                    : !std::ranges::all_of(commit.contributors(), fits, theirs)) {
    throw Malformed("it commits other rows of {} than were pushed", Quote(key_.layout().name));
  }
  committed_ = commit.number();
  const bool adds = std::ranges::count(commit.adding_rows(), key_.layout().id) > 0 && fits(held_);
  if (!commit.contributors().empty() && !adds) {
    held_ = {.request = {}, .terms = terms, .pieces = {}};
  }
  const DType dtype = DTypeOf(terms.array(), key_.layout().dtype);
  for (const std::uint32_t other : commit.contributors()) {
    for (Piece& each : std::exchange(theirs(other).pieces, {})) {
      std::size_t size = 0;
      for (const Span& span : each.spans()) size += span.size;
      if (!terms.overwrites) Scale(each.data(), dtype, size, commit.scale());
      held_.pieces.push_back(std::move(each));
    }
  }
  if (commit.holds_rows()) return;
  held_.round = ++rounds_;
  Apply({&held_, 1}, terms);
  if (!commit.contributors().empty()) held_.pieces.clear();
}

void ServedRows::Merge(std::span<const LatestPush> pushes, std::size_t width, RunMerger& merger) {
  for (const LatestPush& latest : pushes) {
    for (const Piece& piece : latest.pieces) {
      const std::byte* next = piece.data();
      for (const auto [begin, size] : piece.spans()) {
        merger.Add(begin, size, std::exchange(next, next + (size * width)));
      }
    }
  }
}

void ServedRows::Apply(std::span<const LatestPush> pushes, const RowTerms& terms) {
  const bool sums = std::holds_alternative<Sum>(terms.optimizer);
  const trace::Span span(sums ? trace::Kind::kSum : trace::Kind::kSumUpdate,
                         {.key = key_.layout().name, .round = pushes.front().round});
  RunMerger merger;
  Merge(pushes, DTypeSize(DTypeOf(terms.array(), key_.layout().dtype)), merger);
  if (terms.measures) {
    measured_ = MeasureRuns(merger.Take(), key_.layout().dtype);
  } else {
    key_.ApplyRuns(terms, merger.Take());
  }
}

Norms ServedRows::HeldNorms() {
  const std::scoped_lock lock(mu_);
  const DType dtype = DTypeOf(held_.terms.array(), key_.layout().dtype);
  if (!members_.elastic()) return measured_;
  RunMerger merger;
  Merge({&held_, 1}, DTypeSize(dtype), merger);
  return MeasureRuns(merger.Take(), dtype);
}

void ServedRows::Answer(std::vector<Done>& done) {
  const auto staleness = members_.Track([this](int rank) { return pushes_[rank].round; });
  for (int rank = 0; rank < members_.size(); ++rank) {
    LatestPush& latest = pushes_[rank];
    if (!latest.request || staleness.HoldsBack(latest.round)) continue;
    done.push_back({rank, *latest.request});
    latest.request.reset();
    --open_pushes_;
    rounds_ = std::max(rounds_.load(), std::min(staleness.slowest(), latest.round));
  }
}

std::vector<ServedRows::Done> ServedRows::Release() {
  std::vector<Done> done;
  if (const std::scoped_lock lock(mu_); open_pushes_ > 0) Answer(done);
  return done;
}

std::string ServedRows::Pull(const v1::Runs& runs) {
  std::string values(CheckRuns(runs), '\0');
  const Array array = wire::Decode(runs.array());
  const std::size_t width = DTypeSize(DTypeOf(array, key_.layout().dtype));
  const trace::Span span(trace::Kind::kCopy, {values.size(), key_.layout().name});
  char* next = values.data();
  for (int i = 0; i < runs.begins_size(); ++i) {
    key_.ReadRun(array, runs.begins(i), runs.sizes(i), next);
    next += runs.sizes(i) * width;
  }
  return values;
}

std::optional<Clock::time_point> ServedRows::waiting_since() const {
  return open_pushes_ > 0 ? std::optional(last_push_.load()) : std::nullopt;
}

std::optional<Wait> ServedRows::Waiting() {
  if (open_pushes_ == 0) return std::nullopt;
  const std::scoped_lock lock(mu_);
  const auto open =
      std::ranges::find_if(pushes_, [](const LatestPush& p) { return p.request.has_value(); });
  if (open == pushes_.end()) return std::nullopt;
  const auto staleness = members_.Track([this](int rank) { return pushes_[rank].round; });
  return Wait{.what = DescribeRowRound(key_.layout().name, open->round),
              .waiter = static_cast<int>(open - pushes_.begin()),
              .missing = staleness.Missing(open->round),
              .since = last_push_,
              .key = key_.layout().id,
              .number = open->round,
              .rows = true};
}

}  // namespace gradkv::server
