#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "server/jobs.h"

namespace gradkv::server {

// One Exchange stream. It always has a read under way, since holding one rank back could keep
// from it the very result that the others are waiting to send. Pending operations keep it alive.
class Connection final : public Peer, public std::enable_shared_from_this<Connection> {
 public:
  using Stream = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  Connection(Jobs& jobs, const std::optional<std::string>& token)
      : jobs_(jobs), token_(token), stream_(&context_) {}

  grpc::ServerContext& context() { return context_; }
  Stream& stream() { return stream_; }

  void Start();

  // A worker that has stopped reading would otherwise hold on to its attempt's memory, and a caller
  // that gives no proof to its stream.
  void CancelIfOverdue();

  std::string address() const override;
  Backlog backlog() override;
  void Send(const v1::ServerMessage& message, std::span<const wire::Piece> payload) override;
  void End(const std::optional<Error>& failure) override;

 private:
  struct Outgoing {
    std::string header;
    std::vector<wire::Piece> payload;
    Backlog weight;
  };

  void Read();
  void OnRead(bool ok);
  void Admit(const v1::WorkerMessage& message);
  void Join(const v1::WorkerMessage& message);
  void TurnAway(const std::exception& problem);
  void EndWith(grpc::Status status);
  void WriteNext(std::unique_lock<std::mutex> lock);

  Jobs& jobs_;
  const std::optional<std::string>& token_;
  grpc::ServerContext context_;
  Stream stream_;

  // Only the read that has just finished touches these.
  grpc::ByteBuffer incoming_;
  std::string challenge_;  // Empty once the caller is admitted.
  std::shared_ptr<Attempt> attempt_;
  int rank_ = 0;

  std::mutex mu_;
  std::deque<Outgoing> outbox_;
  Backlog backlog_;
  bool writing_ = false;
  std::optional<grpc::Status> end_;
  std::optional<Clock::time_point> proof_due_;
  Clock::time_point ended_at_;
  bool cut_ = false;
};

}  // namespace gradkv::server
