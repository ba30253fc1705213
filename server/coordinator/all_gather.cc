#include "server/coordinator/all_gather.h"

#include <algorithm>
#include <utility>

#include "common/core/bytes.h"
#include "common/core/text.h"
#include "proto/contract.h"

namespace gradkv::server {

void AllGather::Take(int rank, const v1::Gather& piece, wire::Payload& payload) {
  if (!members_.is_member(rank)) {
    if (!piece.admits() || !joiners_.insert(rank).second) throw wire::Malformed("it is no member");
    return FinishIfWhole();
  }
  if (messages_.empty()) {
    call_ = Printable(piece.call().substr(0, 64));
    since_ = Clock::now();
  }
  Message& message = messages_[rank];
  if ((piece.number() != number_ && !members_.elastic()) || message.whole) {
    throw wire::Malformed("gather {} is out of turn", piece.number());
  }
  bytes_ += payload.left();
  if (bytes_ > wire::kMaxGatherBytes) {
    throw MakeError(ErrorCode::kResourceExhausted,
                    "the ranks' messages in {} pass the limit of {} on {}. Make smaller calls.",
                    call_, FormatBytes(wire::kMaxGatherBytes), members_.server());
  }
  payload.AppendTo(message.text, payload.left());
  message.whole = !piece.more();
  message.admits = piece.admits();
  whole_ += message.whole ? 1 : 0;
  FinishIfWhole();
}

void AllGather::Forget(int rank) {
  joiners_.erase(rank);
  if (const auto gone = messages_.extract(rank)) {
    whole_ -= gone.mapped().whole ? 1 : 0;
    bytes_ -= gone.mapped().text.size();
  }
  FinishIfWhole();
}

void AllGather::FinishIfWhole() {
  if (!members_.elastic()) {
    if (whole_ == members_.size()) Finish({});
    return;
  }
  if (whole_ == 0 || whole_ < members_.CountMembers()) return;
  const auto least = static_cast<int>(members_.terms().min_workers());
  v1::Gathered gathered;
  if (std::ranges::all_of(messages_, [](const auto& each) { return each.second.admits; })) {
    if (whole_ + std::ssize(joiners_) < least) return;
    for (const int rank : std::exchange(joiners_, {})) {
      members_.Promote(rank);
      gathered.add_joiners(rank);
    }
  }
  for (const auto& [rank, message] : messages_) gathered.add_members(rank);
  gathered.set_wants_admission(!joiners_.empty() || members_.CountMembers() < least);
  Finish(std::move(gathered));
}

void AllGather::Finish(v1::Gathered gathered) {
  std::string joined;
  for (int rank = 0; rank < members_.size(); ++rank) {
    const std::string& text = messages_[rank].text;
    gathered.add_sizes(text.size());
    joined += text;
  }
  v1::ServerMessage last;
  *last.mutable_gathered() = std::move(gathered);
  Clear();
  ++number_;

  v1::ServerMessage earlier;
  earlier.mutable_gathered();
  wire::Piece rest = wire::Piece::Owning(std::move(joined));
  while (rest.bytes.size() > wire::kMaxPayloadBytes) {
    const wire::Piece piece{rest.bytes.first(wire::kMaxPayloadBytes), rest.owner};
    members_.SendToAll(earlier, {&piece, 1});
    rest.bytes = rest.bytes.subspan(wire::kMaxPayloadBytes);
  }
  members_.SendToAll(last, {&rest, 1});
}

void AllGather::Clear() {
  messages_.clear();
  whole_ = 0;
  bytes_ = 0;
}

std::optional<Wait> AllGather::Waiting() const {
  if (messages_.empty()) return std::nullopt;
  Wait wait{call_, messages_.begin()->first, {}, since_, std::nullopt, number_};
  const bool lacks_joiners = whole_ == members_.CountMembers();
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (!members_.is_member(rank) && (!lacks_joiners || joiners_.contains(rank))) continue;
    const auto message = messages_.find(rank);
    if (message == messages_.end() || !message->second.whole) wait.missing.push_back(rank);
    if (message != messages_.end() && members_.left(wait.waiter)) wait.waiter = rank;
  }
  return wait;
}

}  // namespace gradkv::server
