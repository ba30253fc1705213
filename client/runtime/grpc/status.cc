#include "client/runtime/grpc/status.h"

#include <condition_variable>
#include <mutex>
#include <optional>

#include "client/runtime/grpc/link.h"
#include "proto/convert.h"

namespace gradkv {

v1::StatusReply FetchStatus(const Endpoint& server, std::chrono::duration<double> timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  std::mutex mu;
  std::condition_variable changed;
  std::optional<v1::ServerMessage> latest;
  std::optional<ServerLink::End> end;
  const auto keep = [&](auto& place, auto value) {
    const std::scoped_lock lock(mu);
    place = std::move(value);
    changed.notify_all();
  };
  const auto await = [&](v1::ServerMessage::KindCase kind) {
    std::unique_lock lock(mu);
    changed.wait_until(lock, deadline, [&] { return latest || end; });
    if (latest && latest->kind_case() == kind) return *std::exchange(latest, {});
    if (end && end->failure) throw Error(*end->failure);
    if (!latest && !end) throw NoAnswerFrom(server, "in time");
    throw wire::FromServer(server.address.text(), wire::Malformed("it is no status"));
  };

  Network network;
  const std::shared_ptr<ServerLink> link = network.Connect(
      server,
      {[&](v1::ServerMessage message, auto&& /*payload*/) { keep(latest, std::move(message)); },
       [&](const ServerLink::End& ending) { keep(end, ending); }});
  try {
    await(v1::ServerMessage::kGreeting);
    v1::WorkerMessage request;
    request.mutable_status();
    link->Send(request, {});
    v1::StatusReply reply = await(v1::ServerMessage::kStatus).status();
    link->Cut();
    return reply;
  } catch (const Error&) {
    link->Cut();
    throw;
  }
}

}  // namespace gradkv
