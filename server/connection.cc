#include "server/connection.h"

#include <atomic>
#include <cstdint>
#include <utility>

#include "common/core/log.h"
#include "common/trace/trace.h"
#include "proto/completion.h"
#include "proto/contract.h"
#include "proto/frame.h"
#include "proto/token.h"
#include "server/sockets.h"

namespace gradkv::server {
namespace {

constexpr std::size_t kMaxStrangerBytes = 4096;  // Of a message from a caller who is not admitted.
constexpr std::chrono::seconds kProofWait{30};
constexpr std::chrono::seconds kCancelAfter{3};
constexpr std::chrono::seconds kCutAfter{4};

// A value is read for sending before its receiver's host can push again, but that order runs
// through gRPC's sockets, where ThreadSanitizer cannot see it. It can see this count.
std::atomic<std::uint64_t>& MessagesSent() {
  static std::atomic<std::uint64_t> count = 0;
  return count;
}

grpc::Status ToStatus(const Error& error, std::string_view details) {
  return {static_cast<grpc::StatusCode>(error.code()),
          std::string(std::string_view(error.what()).substr(0, wire::kMaxFailureBytes)),
          std::string(details)};
}

}  // namespace

void Connection::Start() {
  if (token_) {
    challenge_ = wire::RandomHex();
    const std::scoped_lock lock(mu_);
    proof_due_ = Clock::now() + kProofWait;
  }
  v1::ServerMessage message;
  message.mutable_greeting()->set_protocol(wire::kProtocol);
  message.mutable_greeting()->set_instance(jobs_.instance());
  message.mutable_greeting()->set_challenge(challenge_);
  Send(message, {});
  Read();
}

// gRPC gives "ipv4:10.0.0.1:4242", or "ipv6:%5B::1%5D:4242".
std::string Connection::address() const {
  std::string peer = context_.peer();
  peer.erase(0, peer.find(':') + 1);
  const std::size_t end = peer.rfind("%5D");
  if (peer.starts_with("%5B") && end != std::string::npos) {
    return fmt::format("[{}]{}", peer.substr(3, end - 3), peer.substr(end + 3));
  }
  return peer;
}

void Connection::Read() {
  stream_.Read(&incoming_, wire::Then([self = shared_from_this()](bool ok) { self->OnRead(ok); }));
}

void Connection::OnRead(bool ok) {
  if (!ok) {
    if (attempt_) attempt_->Lose(rank_, *this);
    return End(std::nullopt);
  }
  MessagesSent().load(std::memory_order_acquire);
  try {
    const trace::Span span(trace::Kind::kCall, {.bytes = trace::On() ? incoming_.Length() : 0},
                           "receive");
    v1::WorkerMessage message;
    wire::Payload payload = wire::Unframe(
        incoming_, message, challenge_.empty() ? wire::kMaxWorkerHeaderBytes : kMaxStrangerBytes);
    incoming_.Clear();
    attempt_ ? attempt_->Handle(rank_, *this, message, payload) : Join(message);
  } catch (const std::exception& problem) {
    attempt_ ? attempt_->Blame(rank_, *this, problem) : TurnAway(problem);
  }
  if (const std::scoped_lock lock(mu_); end_) return;
  Read();
}

void Connection::Admit(const v1::WorkerMessage& message) {
  const std::string& proof = message.proof().mac();
  if (token_ && wire::IsProof(proof, *token_, challenge_)) {
    challenge_.clear();
    const std::scoped_lock lock(mu_);
    return proof_due_.reset();
  }
  Log().warn("turned {} away: {} token", address(), proof.empty() ? "no" : "wrong");
  EndWith({grpc::UNAUTHENTICATED, proof.empty() ? "it needs a token" : "the token is wrong"});
}

void Connection::Join(const v1::WorkerMessage& message) {
  if (message.has_failure()) return End(std::nullopt);  // It gave up before it came to this server.
  if (!challenge_.empty()) return Admit(message);
  if (message.has_status()) {
    if (backlog().items > 0) throw wire::Malformed("it asks again without reading");
    v1::ServerMessage reply;
    *reply.mutable_status() = jobs_.Status();
    return Send(reply, {});
  }
  if (!message.has_hello()) throw wire::Malformed("the first must be a Hello");
  attempt_ = jobs_.Join(message.hello(), shared_from_this());
  rank_ = static_cast<int>(message.hello().rank());
  if (attempt_) return;
  if (backlog().items > 0) throw wire::Malformed("it says Hello again without reading");
  v1::ServerMessage busy;
  busy.mutable_welcome()->set_busy(true);
  Send(busy, {});
}

void Connection::TurnAway(const std::exception& problem) {
  Error error = AsError(problem);
  if (error.code() == ErrorCode::kInvalidArgument) {
    error = MakeError(error.code(), "it got a malformed message: {}.", error.what());
  }
  Log().warn("turned {} away: {}", address(), error.what());
  EndWith(ToStatus(error, ""));
}

Peer::Backlog Connection::backlog() {
  const std::scoped_lock lock(mu_);
  return backlog_;
}

void Connection::Send(const v1::ServerMessage& message, std::span<const wire::Piece> payload) {
  Outgoing outgoing{message.SerializeAsString(), {payload.begin(), payload.end()}, {1, 0}};
  if (message.has_results()) {
    outgoing.weight.items = payload.size();
  } else if (message.has_post()) {
    outgoing.weight.items = 0;  // It was not asked for, and its sender's rounds bound it.
  } else {
    outgoing.weight.bytes = outgoing.header.size();
    for (const wire::Piece& piece : payload) outgoing.weight.bytes += piece.bytes.size();
  }
  std::unique_lock lock(mu_);
  if (end_) return;
  backlog_.items += outgoing.weight.items;
  backlog_.bytes += outgoing.weight.bytes;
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
  Outgoing next = std::move(outbox_.front());
  outbox_.pop_front();
  backlog_.items -= next.weight.items;
  backlog_.bytes -= next.weight.bytes;
  lock.unlock();
  const grpc::ByteBuffer frame = wire::Frame(std::move(next.header), next.payload);
  MessagesSent().fetch_add(1, std::memory_order_release);
  trace::Sending sending;
  if (trace::Track* const track = trace::Current()) sending = {*track, frame.Length()};
  stream_.Write(frame, wire::Then([self = shared_from_this(), sending](bool /*ok*/) {
                  sending.End();
                  self->WriteNext(std::unique_lock(self->mu_));
                }));
}

void Connection::CancelIfOverdue() {
  std::unique_lock lock(mu_);
  if (!end_ && proof_due_ && Clock::now() > *proof_due_) {
    lock.unlock();
    return EndWith({grpc::UNAUTHENTICATED, "no proof of the token came in time"});
  }
  if (!end_) return;
  if (Clock::now() - ended_at_ > kCancelAfter) context_.TryCancel();
  if (Clock::now() - ended_at_ > kCutAfter && !std::exchange(cut_, true)) CutConnection(address());
}

}  // namespace gradkv::server
