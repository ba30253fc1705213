#include "server/coordinator/all_gather.h"

#include <utility>

#include "common/core/bytes.h"
#include "common/core/text.h"
#include "proto/contract.h"

namespace gradkv::server {

void AllGather::Take(int rank, const v1::Gather& piece, wire::Payload& payload) {
  if (messages_.empty()) {
    call_ = Printable(piece.call().substr(0, 64));
    since_ = Clock::now();
  }
  Message& message = messages_[rank];
  if (piece.number() != number_ || message.whole) {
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
  if (message.whole && ++whole_ == members_.size()) Finish();
}

void AllGather::Finish() {
  v1::ServerMessage last;
  std::string joined;
  for (const auto& [rank, message] : messages_) {
    last.mutable_gathered()->add_sizes(message.text.size());
    joined += message.text;
  }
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
  for (int rank = 0; rank < members_.size(); ++rank) {
    const auto message = messages_.find(rank);
    if (message == messages_.end() || !message->second.whole) wait.missing.push_back(rank);
    if (message != messages_.end() && members_.left(wait.waiter)) wait.waiter = rank;
  }
  return wait;
}

}  // namespace gradkv::server
