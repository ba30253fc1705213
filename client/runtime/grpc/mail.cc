#include "client/runtime/grpc/mail.h"

#include <algorithm>
#include <utility>

#include "proto/contract.h"

namespace gradkv {

void Mail::Post(int to, const v1::PeerMessage& message, std::string data) {
  if (to == rank_) return Deliver({rank_, message, std::move(data)});
  const auto serves = [to](const Endpoint& each) {
    return std::ranges::binary_search(each.ranks, to);
  };
  const auto& endpoints = servers_.endpoints();
  const auto server = std::ranges::find_if(endpoints, serves) - endpoints.begin();
  Send(static_cast<int>(server), {&to, 1}, message, std::move(data));
}

void Mail::PostToAll(const v1::PeerMessage& message) {
  for (int server = 0; server < servers_.size(); ++server) {
    std::vector<int> ranks = servers_.endpoints()[server].ranks;
    std::erase(ranks, rank_);
    if (!ranks.empty()) Send(server, ranks, message, {});
  }
  Deliver({rank_, message, {}});
}

void Mail::Send(int server, std::span<const int> to, const v1::PeerMessage& message,
                std::string data) {
  v1::WorkerMessage piece;
  v1::Post& post = *piece.mutable_post();
  post.mutable_to()->Assign(to.begin(), to.end());
  post.set_header_bytes(message.ByteSizeLong());
  data.insert(0, message.SerializeAsString());
  wire::Piece rest = wire::Piece::Owning(std::move(data));
  const std::scoped_lock lock(sending_mu_);
  do {
    const wire::Bytes bytes = rest.bytes.first(std::min(rest.bytes.size(), wire::kMaxPayloadBytes));
    rest.bytes = rest.bytes.subspan(bytes.size());
    post.set_more(!rest.bytes.empty());
    servers_.link(server).Send(piece, {{bytes, rest.owner}});
  } while (post.more());
}

void Mail::OnPiece(const v1::Post& piece, wire::Payload& payload) {
  const auto from = static_cast<int>(piece.from());
  payload.AppendTo(arriving_[from], payload.left());
  if (piece.more()) return;
  Letter letter{from, {}, std::move(arriving_.extract(from).mapped())};
  if (piece.header_bytes() > letter.data.size() ||
      !letter.message.ParseFromArray(letter.data.data(), static_cast<int>(piece.header_bytes()))) {
    throw wire::Malformed("it has a post from rank {} that makes no sense", from);
  }
  letter.data.erase(0, piece.header_bytes());
  Deliver(std::move(letter));
}

void Mail::Deliver(Letter letter) {
  const bool wakes = !letter.periodic();
  {
    const std::scoped_lock lock(mu_);
    letters_.push_back(std::move(letter));
  }
  if (wakes) group_.Notify(group_.rank());
}

std::deque<Mail::Letter> Mail::Take() {
  const std::scoped_lock lock(mu_);
  return std::exchange(letters_, {});
}

}  // namespace gradkv
