// What a server does with its workers' messages, in process and with no socket.
//
// An input that starts with '#' is a conversation. Each further line is "STREAM BYTES MESSAGE": a
// digit for the worker, the size of the payload, and a WorkerMessage in protobuf's text format.
// With no message, the stream ends. Any other input is one frame as it travels, which must be read
// as protobuf's own parser reads it.
#include <google/protobuf/stubs/logging.h>
#include <google/protobuf/text_format.h>
#include <grpcpp/support/byte_buffer.h>

#include <array>
#include <map>
#include <sstream>

#include "fuzz.h"
#include "proto/frame.h"
#include "server/jobs.h"

namespace gradkv::fuzz {
namespace {

constexpr std::size_t kMemoryLimit = std::size_t{4} << 20;
constexpr std::size_t kMostPayloadBytes = 2 * wire::kChunkBytes;

void CheckFrame(std::string_view input) {
  const std::size_t cut =
      input.empty() ? 0 : static_cast<unsigned char>(input.back()) % input.size();
  const std::array slices = {grpc::Slice(std::string(input.substr(0, cut))),
                             grpc::Slice(std::string(input.substr(cut)))};
  v1::WorkerMessage message;
  v1::WorkerMessage expected;
  try {
    wire::Payload payload = wire::Unframe({slices.data(), slices.size()}, message);
    payload.AppendTo(*message.mutable_payload(), payload.left());
  } catch (const Error& error) {
    return Require(error.code() == ErrorCode::kInvalidArgument, "a refusal blames the input");
  }
  if (!expected.ParseFromString(std::string(input))) return;  // It takes fewer padded numbers.
  message.DiscardUnknownFields();
  expected.DiscardUnknownFields();
  Require(message.SerializeAsString() == expected.SerializeAsString(), "protobuf reads the same");
}

// Does what server::Connection does, without gRPC.
class Stream final : public server::Peer, public std::enable_shared_from_this<Stream> {
 public:
  std::string address() const override { return "fuzzer"; }
  Backlog backlog() override { return {}; }

  void Send(const v1::ServerMessage& message, std::span<const wire::Piece> payload) override {
    v1::ServerMessage arrived;
    wire::Payload values = wire::Unframe(wire::Frame(message, payload), arrived);
    std::string copy;
    values.AppendTo(copy, values.left());  // AddressSanitizer sees where they lie.
  }

  void End(const std::optional<Error>& failure) override {
    ended_ = true;
    if (failure && failure->code() == ErrorCode::kInternal) fault_ = failure->what();
  }

  void Receive(server::Jobs& jobs, const v1::WorkerMessage& sent, std::size_t payload_bytes) {
    if (ended_) return;
    std::string values(std::min(payload_bytes, kMostPayloadBytes), '\x3c');
    v1::WorkerMessage message;
    wire::Payload payload = wire::Unframe(
        wire::Frame(sent, std::array{wire::Piece::Owning(std::move(values))}), message);
    if (attempt_) return attempt_->Handle(rank_, *this, message, payload);
    if (!message.has_hello()) return End(std::nullopt);
    try {
      attempt_ = jobs.Join(message.hello(), shared_from_this());
      rank_ = static_cast<int>(message.hello().rank());
    } catch (const Error& error) {
      End(error);
    }
  }

  void HangUp() {
    if (attempt_ && !ended_) attempt_->Lose(rank_, *this);
    attempt_.reset();
    ended_ = true;
  }

  const std::string& fault() const { return fault_; }

 private:
  std::shared_ptr<server::Attempt> attempt_;
  int rank_ = 0;
  bool ended_ = false;
  std::string fault_;
};

void CheckConversation(std::string_view input) {
  server::Jobs jobs(kMemoryLimit, /*max_jobs=*/2);
  std::map<char, std::shared_ptr<Stream>> streams;
  bool reported = false;  // A worker may fail its attempt with any code.
  std::istringstream lines{std::string(input)};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    char name = 0;
    std::size_t payload_bytes = 0;
    if (!(fields >> name >> payload_bytes)) continue;
    std::string text;
    std::getline(fields, text);
    v1::WorkerMessage message;
    if (!google::protobuf::TextFormat::ParseFromString(text, &message)) continue;
    if (!message.ParseFromString(message.SerializeAsString())) continue;  // It is not UTF-8.
    if (message.has_hello() && message.hello().protocol() == 0) {
      message.mutable_hello()->set_protocol(wire::kProtocol);  // So seeds outlast a version.
    }
    reported |= message.has_failure();
    std::shared_ptr<Stream>& stream = streams[name];
    if (!stream) stream = std::make_shared<Stream>();
    text.empty() ? stream->HangUp() : stream->Receive(jobs, message, payload_bytes);
  }

  jobs.Tick();
  v1::StatusReply status;
  Require(status.ParseFromString(jobs.Status().SerializeAsString()), "the status can be read");
  Require(status.memory().peak() <= kMemoryLimit, "the server keeps to its memory limit");
  for (const auto& [name, stream] : streams) {
    stream->HangUp();
    Require(reported || stream->fault().empty(), "no message is the server's fault",
            stream->fault());
  }
  status = jobs.Status();
  Require(status.jobs().empty(), "a job ends with its streams", status.DebugString());
  Require(status.memory().total() == 0, "a job's memory goes with it", status.DebugString());
}

}  // namespace

void Try(std::string_view input) {
  const google::protobuf::LogSilencer quiet;
  input.starts_with('#') ? CheckConversation(input) : CheckFrame(input);
}

}  // namespace gradkv::fuzz
