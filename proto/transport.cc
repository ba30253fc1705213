#include "proto/transport.h"

#include <grpc/compression.h>
#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpc/support/sync.h>
#include <grpcpp/support/channel_arguments.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <utility>

#include "common/core/error.h"
#include "common/core/log.h"
#include "common/core/text.h"
#include "proto/contract.h"

namespace gradkv::wire {
namespace {

// gRPC's own log repeats our errors in other words, so it is kept only if asked for.
void QuietenGrpc() {
  if (GetEnv("GRPC_VERBOSITY")) return;
#ifdef GRADKV_GRPC_HAS_OWN_LOG
  gpr_set_log_function(
      [](gpr_log_func_args* entry) { Log().debug("gRPC: {}", Printable(entry->message)); });
#endif  // Later ones write to Abseil's log, which is the program's to set up.
}

// gRPC reads into fresh memory, which glibc would give back to the kernel after each message, so
// that every page of the next one faults. Freeing one large block raises glibc's thresholds, as
// freeing any large tensor does. Unlike mallopt, it overrides nothing that a user has set.
void KeepReceiveBuffers() {
  void* volatile block = std::malloc(std::size_t{31} << 20);
  std::free(block);
}

bool SetCongestionControl(int fd, std::string_view name) {
  return setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size()) == 0;
}

// BBR all but stops a connection for 200 ms in every 10 s, and a round waits for the slowest of
// many. Any other choice of the host's is left alone.
void AvoidBbr(int fd) {
  std::array<char, 16> name = {};
  socklen_t size = name.size() - 1;
  getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name.data(), &size);
  if (std::string_view(name.data()).starts_with("bbr") && !SetCongestionControl(fd, "cubic")) {
    SetCongestionControl(fd, "reno");  // The one that every user is allowed.
  }
}

std::optional<std::string> ChosenCongestionControl() {
  std::optional<std::string> name = GetEnv("GRADKV_TCP_CONGESTION");
  if (!name) return name;
  const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const bool allowed = SetCongestionControl(probe, *name);
  close(probe);
  if (allowed) return name;
  throw MakeError(ErrorCode::kInvalidArgument,
                  "GRADKV_TCP_CONGESTION is {}. Use one that "
                  "/proc/sys/net/ipv4/tcp_allowed_congestion_control lists.",
                  Quote(*name));
}

// ChannelArguments::SetSocketMutator is public, but the layout of its argument is in a header that
// gRPC does not install. The fault tests would show a change.
struct Mutator {
  struct Methods {
    void* on_socket_unless_accepted;
    int (*compare)(Mutator* a, Mutator* b);
    void (*destroy)(Mutator* self);
    bool (*on_socket)(const int* fd, Mutator* self);  // It begins a larger record.
  };

  const Methods* methods;
  gpr_refcount references;
  std::function<void(int)> body;
};

constexpr Mutator::Methods kMethods = {
    nullptr,
    [](Mutator* a, Mutator* b) { return std::less()(a, b) ? -1 : static_cast<int>(a != b); },
    [](Mutator* self) { delete self; },
    [](const int* fd, Mutator* self) {
      self->body(*fd);
      return true;
    },
};

}  // namespace

void PrepareProcess() {
  QuietenGrpc();
  KeepReceiveBuffers();
  grpc_init();  // For good: shutting gRPC down can wait 10 s for one of its pollers.
}

void SetUpTransport(grpc::ChannelArguments& arguments, const Address& server,
                    std::chrono::duration<double> keepalive, std::function<void(int)> on_socket) {
  const auto body = [chosen = ChosenCongestionControl(), on_socket = std::move(on_socket)](int fd) {
    chosen ? static_cast<void>(SetCongestionControl(fd, *chosen)) : AvoidBbr(fd);
    if (on_socket) on_socket(fd);
  };
  auto* const mutator = new Mutator{&kMethods, {}, body};
  gpr_ref_init(&mutator->references, 1);
  arguments.SetSocketMutator(reinterpret_cast<grpc_socket_mutator*>(mutator));  // It takes it.

  const int third_ms = static_cast<int>(keepalive.count() * 1000 / 3);
  const std::pair<const char*, int> settings[] = {
      {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, static_cast<int>(kMaxMessageBytes)},
      {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, static_cast<int>(kMaxMessageBytes)},
      // gRPC would inflate a message whole before it looked at its size, or at the token.
      {GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1 << GRPC_COMPRESS_NONE},
      {GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0},
      {GRPC_ARG_KEEPALIVE_TIME_MS, third_ms},
      {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 2 * third_ms},
      {"grpc.http2.ping_timeout_ms",
       2 * third_ms},  // Newer gRPC goes by this, a minute by default.
      {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
      // By default pings stop after two, or count as abuse, while a stream waits at a barrier.
      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
      {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
  };
  for (const auto& [name, value] : settings) arguments.SetInt(name, value);

  // gRPC sizes its window to the link, which across hosts beats a fixed one. On loopback it grows
  // to a whole round, which a busy receiver then takes into fresh memory.
  if (server.loopback()) {
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 8 << 20);
  }
}

}  // namespace gradkv::wire
