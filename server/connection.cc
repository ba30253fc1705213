#include "server/connection.h"

#include <utility>

#include "common/core/log.h"
#include "proto/completion.h"
#include "proto/contract.h"
#include "proto/frame.h"

namespace gradkv::server {
namespace {

// What may wait for a worker that does not read, not counting large values, which are only lent.
// An honest worker has one result open for each chunk, and one gather.
constexpr std::size_t kMaxOutboxCost = std::size_t{512} << 20;
constexpr std::size_t kCostOfAMessage = 512;
constexpr std::size_t kCostOfAPiece = 128;

constexpr std::chrono::seconds kEndWait{5};

std::size_t CostOf(const v1::ServerMessage& message, std::span<const wire::Piece> payload) {
  std::size_t cost = kCostOfAMessage + message.ByteSizeLong();
  for (const wire::Piece& piece : payload) {
    const bool lent = message.has_results() && piece.bytes.size() >= wire::kBorrowFromBytes;
    cost += kCostOfAPiece + (lent ? 0 : piece.bytes.size());
  }
  return cost;
}

grpc::Status ToStatus(const Error& error, std::string_view details) {
  return {static_cast<grpc::StatusCode>(error.code()),
          std::string(std::string_view(error.what()).substr(0, wire::kMaxFailureBytes)),
          std::string(details)};
}

}  // namespace

void Connection::Start(const grpc::Status& verdict) {
  if (!verdict.ok()) return EndWith(verdict);
  v1::ServerMessage message;
  message.mutable_greeting()->set_protocol(wire::kProtocol);
  message.mutable_greeting()->set_instance(jobs_.instance());
  Send(message, {});
  Read();
}

// gRPC gives "ipv4:10.0.0.1:4242", or "ipv6:%5B::1%5D:4242".
std::string Connection::address() const {
  std::string peer = context_.peer();
  peer.erase(0, peer.find(':') + 1);
  if (peer.starts_with("%5B")) peer.replace(0, 3, "[");
  if (const std::size_t end = peer.rfind("%5D"); end != std::string::npos)
    peer.replace(end, 3, "]");
  return peer;
}

void Connection::Read() {
  stream_.Read(&incoming_, wire::Then([self = shared_from_this()](bool ok) { self->OnRead(ok); }));
}

void Connection::OnRead(bool ok) {
  if (!ok) {
    if (attempt_) attempt_->Lose(rank_);
    return End(std::nullopt);
  }
  try {
    v1::WorkerMessage message;
    wire::Payload payload = wire::Unframe(incoming_, message);
    incoming_.Clear();
    attempt_ ? attempt_->Handle(rank_, message, payload) : Join(message);
  } catch (const std::exception& problem) {
    attempt_ ? attempt_->Blame(rank_, problem) : TurnAway(problem);
  }
  if (const std::scoped_lock lock(mu_); end_) return;
  Read();
}

void Connection::Join(const v1::WorkerMessage& message) {
  if (message.has_failure()) return End(std::nullopt);  // It gave up before it came to this server.
  if (!message.has_hello()) throw wire::Malformed("the first must be a Hello");
  attempt_ = jobs_.Join(message.hello(), shared_from_this());
  rank_ = static_cast<int>(message.hello().rank());
  if (attempt_) return;
  v1::ServerMessage busy;
  busy.mutable_welcome()->set_busy(true);
  Send(busy, {});
}

void Connection::TurnAway(const std::exception& problem) {
  const auto* const known = dynamic_cast<const Error*>(&problem);
  Error error = known != nullptr ? *known : Error(ErrorCode::kInternal, problem.what());
  if (error.code() == ErrorCode::kInvalidArgument) {
    error = MakeError(error.code(), "it got a malformed message: {}.", error.what());
  }
  Log().warn("turned {} away: {}", address(), error.what());
  EndWith(ToStatus(error, ""));
}

void Connection::Send(const v1::ServerMessage& message, std::span<const wire::Piece> payload) {
  Outgoing outgoing{wire::Frame(message, payload), CostOf(message, payload)};
  std::unique_lock lock(mu_);
  if (end_) return;
  if (outbox_cost_ > kMaxOutboxCost) return context_.TryCancel();  // Its read will then fail.
  outbox_cost_ += outgoing.cost;
  outbox_.push_back(std::move(outgoing));
  if (!writing_) WriteNext(std::move(lock));
}

void Connection::End(const std::optional<Error>& failure) {
  EndWith(failure ? ToStatus(*failure, wire::kOwnStatus) : grpc::Status::OK);
}

void Connection::EndWith(grpc::Status status) {
  std::unique_lock lock(mu_);
  if (end_) return;
  end_ = std::move(status);
  ended_at_ = Clock::now();
  outbox_.clear();
  if (!writing_) WriteNext(std::move(lock));
}

// gRPC sends on the calling thread, so the lock goes first.
void Connection::WriteNext(std::unique_lock<std::mutex> lock) {
  writing_ = end_ || !outbox_.empty();
  if (end_) {
    const grpc::Status status = *end_;
    lock.unlock();
    return stream_.Finish(status, wire::Then([self = shared_from_this()](bool /*ok*/) {}));
  }
  if (outbox_.empty()) return;
  const Outgoing next = std::move(outbox_.front());
  outbox_.pop_front();
  outbox_cost_ -= next.cost;
  lock.unlock();
  stream_.Write(next.buffer, wire::Then([self = shared_from_this()](bool /*ok*/) {
                  self->WriteNext(std::unique_lock(self->mu_));
                }));
}

void Connection::CancelIfOverdue() {
  const std::scoped_lock lock(mu_);
  if (end_ && Clock::now() - ended_at_ > kEndWait) context_.TryCancel();
}

}  // namespace gradkv::server
