#include "client/runtime/grpc/link.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "client/runtime/grpc/channel.h"
#include "client/runtime/grpc/message_sizer.h"
#include "common/core/limits.h"
#include "common/core/thread.h"
#include "common/trace/trace.h"
#include "proto/completion.h"
#include "proto/contract.h"
#include "proto/convert.h"
#include "proto/frame.h"

namespace gradkv {
namespace {

constexpr std::chrono::milliseconds kCloggedAfter{500};

class GrpcLink;

// A store's links, which advance abreast. TCP shares a worker's bandwidth unevenly among them, and
// a server can answer only as far as its slowest worker has come, so without this the results
// would start late and the way back would stand idle meanwhile.
struct Formation {
  std::mutex mu;  // For all that the links send.
  std::vector<GrpcLink*> links;
};

class GrpcLink final : public ServerLink, public std::enable_shared_from_this<GrpcLink> {
 public:
  GrpcLink(const Endpoint& server, Listener listener, std::shared_ptr<Formation> formation)
      : address_(server.address.text()),
        weight_(server.weight),
        channel_(server),
        listener_(std::move(listener)),
        formation_(std::move(formation)),
        mu_(formation_->mu) {}

  void Start(grpc::CompletionQueue& queue) {
    const std::scoped_lock lock(mu_);
    formation_->links.push_back(this);
    stream_ = grpc::GenericStub(channel_.get())
                  .PrepareCall(context_.get(), "/gradkv.v1.Store/Exchange", &queue);
    stream_->StartCall(Then(&GrpcLink::OnStart));
  }

  void Send(const v1::WorkerMessage& message, std::vector<wire::Piece> payload) override {
    Add(ahead_, wire::Frame(message, payload));
  }

  void SendBehind(const v1::WorkerMessage& message) override { Add(behind_, wire::Frame(message)); }

  void Queue(int priority, const OutgoingPart& outgoing) override {
    const std::scoped_lock lock(mu_);
    if (sealed_) return;
    if (queued_.empty()) {
      position_ = Rear().value_or(0);
      sizer_.Restart();
    }
    queued_[priority].push_back(outgoing);
    queued_bytes_ += outgoing.tensor.size();
    if (queued_bytes_ >= wire::kChunkBytes) WriteNext();
  }

  bool Clogged() override {
    const std::scoped_lock lock(mu_);
    return writing_ && std::chrono::steady_clock::now() - written_at_ > kCloggedAfter;
  }

  void Flush() override {
    const std::scoped_lock lock(mu_);
    WriteNext();
  }

  void SendLast(const v1::WorkerMessage& message) override {
    const std::scoped_lock lock(mu_);
    if (sealed_) return;
    Seal();
    ahead_.push_back(wire::Frame(message));
    WriteNext();
  }

  void Cut() override {
    std::unique_lock lock(mu_);
    if (!context_) return;
    Seal();
    context_->TryCancel();
    channel_.sockets().Cut();
    idle_.wait(lock, [this] { return ended_ && !writing_; });
    stream_.reset();  // What flow control held back stays with the call for as long as that lives.
    context_.reset();
    lock.unlock();
    const auto deadline = std::chrono::steady_clock::now() + kHaltWait;
    while (loan_.use_count() > 1 && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

 private:
  void* Then(void (GrpcLink::*step)(bool)) {
    return wire::Then([self = shared_from_this(), step](bool ok) { (*self.*step)(ok); });
  }

  void Add(std::deque<grpc::ByteBuffer>& messages, const grpc::ByteBuffer& message) {
    const std::scoped_lock lock(mu_);
    if (sealed_) return;
    messages.push_back(message);
    WriteNext();
  }

  void OnStart(bool ok) {
    OnWrite(ok);
    ok ? Read() : stream_->Finish(&status_, Then(&GrpcLink::OnFinish));
  }

  void Read() { stream_->Read(&incoming_, Then(&GrpcLink::OnRead)); }

  void OnRead(bool ok) {
    if (!ok) return stream_->Finish(&status_, Then(&GrpcLink::OnFinish));
    reached_ = true;
    try {
      v1::ServerMessage message;
      wire::Payload payload = wire::Unframe(incoming_, message);
      incoming_.Clear();
      if (message.has_greeting()) AnswerGreeting(message.greeting());
      if (!refusal_) listener_.on_message(std::move(message), std::move(payload));
    } catch (const std::exception& problem) {
      if (!refusal_) refusal_ = wire::FromServer(address_, problem);
    }
    if (refusal_) context_->TryCancel();
    Read();
  }

  void AnswerGreeting(const v1::Greeting& greeting) try {
    if (greeting.protocol() != wire::kProtocol) {
      throw MakeError(ErrorCode::kFailedPrecondition,
                      "server {} speaks gradkv's protocol {}, and this worker speaks {}. Install "
                      "the same version on both.",
                      address_, greeting.protocol(), wire::kProtocol);
    }
    if (greeting.challenge().empty()) return;
    v1::WorkerMessage answer;
    answer.mutable_proof()->set_mac(channel_.Prove(greeting.challenge()));
    Send(answer, {});
  } catch (const Error& error) {
    refusal_ = error;
  }

  void OnFinish(bool /*ok*/) {
    End end{refusal_, !reached_ && Channel::MayComeLater(status_)};
    if (!refusal_ && !status_.ok()) end.failure = channel_.Explain(status_, reached_);
    listener_.on_end(end);
    const std::scoped_lock lock(mu_);
    Seal();
    ended_ = true;
    std::erase(formation_->links, this);
    idle_.notify_all();
  }

  void OnWrite(bool ok) {
    const std::scoped_lock lock(mu_);
    writing_ = false;
    std::exchange(sending_, {}).End();
    if (!ok) Seal();  // The read will fail too, and find out why.
    WriteNext();
    for (GrpcLink* const link : formation_->links) link->WriteNext();
    if (ended_) idle_.notify_all();
  }

  // The rest need mu_.

  void Seal() {
    sealed_ = true;
    ahead_.clear();
    queued_.clear();
    behind_.clear();
  }

  // The position of the link that is furthest behind, among those with parts to send.
  std::optional<std::size_t> Rear() const {
    std::optional<std::size_t> rear;
    for (const GrpcLink* const link : formation_->links) {
      if (!link->queued_.empty()) rear = std::min(link->position_, rear.value_or(link->position_));
    }
    return rear;
  }

  void WriteNext() {
    if (writing_) return;
    if (ahead_.empty() && !queued_.empty()) {
      if (position_ > Rear()) return;
      ahead_.push_back(Pack());
    }
    std::deque<grpc::ByteBuffer>& messages = ahead_.empty() ? behind_ : ahead_;
    if (messages.empty()) return;
    writing_ = true;
    written_at_ = std::chrono::steady_clock::now();
    if (track_ != nullptr) sending_ = {*track_, messages.front().Length()};
    stream_->Write(messages.front(), Then(&GrpcLink::OnWrite));
    messages.pop_front();
  }

  grpc::ByteBuffer Pack() {
    v1::WorkerMessage message;
    v1::Parts& parts = *message.mutable_parts();
    std::vector<wire::Piece> payload;
    std::optional<Optimizer> last;
    const std::size_t room = sizer_.Next();
    if (const int unsent = sizer_.unsent_bytes(); std::exchange(unsent_, unsent) != unsent) {
      channel_.sockets().LimitUnsent(unsent);
    }
    for (std::size_t bytes = 0; !queued_.empty() &&
                                parts.parts_size() < wire::kMaxPartsPerMessage &&
                                parts.optimizers_size() < wire::kMaxOptimizersPerMessage;) {
      std::deque<OutgoingPart>& first = queued_.begin()->second;
      const OutgoingPart& outgoing = first.front();
      if (bytes > 0 && bytes + outgoing.tensor.size() > room) break;
      if (outgoing.round > 0 && outgoing.optimizer != last) {
        *parts.add_optimizers() = wire::Encode(last.emplace(outgoing.optimizer));
      }
      v1::Part& part = *parts.add_parts();
      part.set_kind(outgoing.kind);
      part.set_key(outgoing.key);
      part.set_chunk(outgoing.chunk);
      part.set_round(outgoing.round);
      part.set_stage(outgoing.stage);
      part.set_carry(outgoing.carry);
      part.set_wants_value(outgoing.wants_value);
      if (outgoing.round > 0) part.set_optimizer(parts.optimizers_size() - 1);
      if (outgoing.weights_hash) part.set_weights_hash(*outgoing.weights_hash);
      part.set_gradient_at(outgoing.gradient_at);
      part.set_value_at(outgoing.value_at);
      if (outgoing.gradient_at == 0) payload.push_back({outgoing.tensor, loan_});
      bytes += outgoing.tensor.size();
      position_ += outgoing.tensor.size() / weight_;
      sizer_.Count(outgoing.tensor.size());
      queued_bytes_ -= outgoing.tensor.size();
      first.pop_front();
      if (first.empty()) queued_.erase(queued_.begin());
    }
    return wire::Frame(message, payload);
  }

  const std::string address_;
  const std::size_t weight_;
  const Channel channel_;
  const Listener listener_;
  trace::Track* const track_ = trace::Current();
  const std::shared_ptr<Formation> formation_;
  std::unique_ptr<grpc::ClientContext> context_ = std::make_unique<grpc::ClientContext>();
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  const std::shared_ptr<const void> loan_ = std::make_shared<char>();  // Held with each tensor.

  // The network's thread has these to itself.
  grpc::ByteBuffer incoming_;
  grpc::Status status_;
  bool reached_ = false;
  std::optional<Error> refusal_;  // Why this end has given the stream up.

  std::mutex& mu_;
  std::condition_variable idle_;
  std::deque<grpc::ByteBuffer> ahead_;
  std::map<int, std::deque<OutgoingPart>, std::greater<>> queued_;  // By priority.
  std::size_t queued_bytes_ = 0;
  // Bytes sent, over its weight. After a pause it starts level with the rear.
  std::size_t position_ = 0;
  MessageSizer sizer_;
  int unsent_ = 0;
  std::deque<grpc::ByteBuffer> behind_;
  bool writing_ = true;  // Starting the call counts.
  std::chrono::steady_clock::time_point written_at_;
  trace::Sending sending_;
  bool sealed_ = false;
  bool ended_ = false;
};

}  // namespace

struct Network::Queue : grpc::CompletionQueue {
  const std::shared_ptr<Formation> formation = std::make_shared<Formation>();
};

Network::Network() {
  StartGrpc();
  queue_ = std::make_unique<Queue>();
  thread_ = StartThread([this] { wire::Serve(*queue_); });
}

Network::~Network() { queue_->Shutdown(); }

std::shared_ptr<ServerLink> Network::Connect(const Endpoint& server,
                                             ServerLink::Listener listener) {
  auto link = std::make_shared<GrpcLink>(server, std::move(listener), queue_->formation);
  link->Start(*queue_);
  return link;
}

}  // namespace gradkv
