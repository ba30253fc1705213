#include "client/backends/distributed/key_admin.h"

#include <algorithm>
#include <map>
#include <utility>

#include "proto/contract.h"
#include "proto/convert.h"

namespace gradkv {
namespace {

constexpr std::size_t kOpenFills = 16;

}  // namespace

std::optional<Error> KeyAdmin::Await(std::size_t open) {
  std::optional<Error> refusal;
  for (; tickets_.size() > open; tickets_.pop_front()) {
    const GrpcCoordinator::Ticket& ticket = *tickets_.front();
    session_.Wait(coordinator_.AnswerTo(ticket, call_));
    if (!refusal) refusal = ticket.refusal;
  }
  return refusal;
}

void KeyAdmin::AwaitReservations() {
  if (const std::optional<Error> refusal = Await()) {
    Conclude(/*commit=*/false);
    throw Error(*refusal);
  }
}

void KeyAdmin::Conclude(bool commit) {
  v1::Request request;
  request.mutable_conclude()->set_commit(commit);
  for (int server = 0; server < coordinator_.servers().size(); ++server) {
    tickets_.push_back(coordinator_.Ask(server, request));
  }
  Await();
}

void KeyAdmin::AddKeys(KeyId first, std::span<const NewKey> keys,
                       std::span<const RemoteKey> placed) {
  std::map<int, v1::Request> by_server;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    for (const Slice& slice : placed[i].slices) {
      v1::AddKeys& request = *by_server[slice.owner].mutable_add_keys();
      v1::AddKeys::Key& key = *request.add_keys();
      key.set_id(static_cast<std::uint32_t>(first + i));
      key.set_name(keys[i].name);
      key.set_dtype(wire::Encode(placed[i].dtype));
      key.set_elements(slice.size);
      key.set_first_element(slice.begin);
      key.set_is_state(keys[i].is_state);
      key.set_dealt_width(keys[i].dealt_width);
      key.set_table(keys[i].table);
      key.set_holds_average(keys[i].holds_average);
      *key.mutable_optimizer() = wire::Encode(keys[i].optimizer);
      if (request.keys_size() < wire::kMaxOptimizersPerMessage) continue;
      tickets_.push_back(coordinator_.Ask(slice.owner, by_server.extract(slice.owner).mapped()));
    }
  }
  for (auto& [server, request] : by_server) tickets_.push_back(coordinator_.Ask(server, request));
  AwaitReservations();
}

void KeyAdmin::AskForRule(std::span<const KeyId> keys, const Optimizer& optimizer,
                          const Slices& slices, v1::SetRule* (v1::Request::*kind)()) {
  std::map<int, v1::Request> by_server;
  for (const KeyId key : keys) {
    for (const Slice& slice : slices(key)) {
      (by_server[slice.owner].*kind)()->add_keys(static_cast<std::uint32_t>(key));
    }
  }
  for (auto& [server, request] : by_server) {
    *(request.*kind)()->mutable_optimizer() = wire::Encode(optimizer);
    tickets_.push_back(coordinator_.Ask(server, request));
  }
}

void KeyAdmin::ResetRule(std::span<const KeyId> keys, const Optimizer& optimizer,
                         const Slices& slices) {
  AskForRule(keys, optimizer, slices, &v1::Request::mutable_reset_rule);
  AwaitReservations();
}

void KeyAdmin::ExtendRule(std::span<const KeyId> keys, const Optimizer& optimizer,
                          const Slices& slices) {
  AskForRule(keys, optimizer, slices, &v1::Request::mutable_extend_rule);
  if (const std::optional<Error> refusal = Await()) throw Error(*refusal);
}

template <typename Question, typename Answer>
std::vector<Answer> KeyAdmin::AskAbout(std::span<const KeyId> keys, const Slices& slices,
                                       const std::function<bool(int)>& wanted,
                                       Question* (v1::Request::*question)(),
                                       std::vector<Answer> GrpcCoordinator::Ticket::* answers) {
  std::map<int, std::vector<std::size_t>> by_server;  // Positions in `keys`.
  for (std::size_t i = 0; i < keys.size(); ++i) {
    for (const Slice& slice : slices(keys[i])) {
      if (wanted(slice.owner)) by_server[slice.owner].push_back(i);
    }
  }
  for (const auto& [server, positions] : by_server) {
    v1::Request request;
    for (const std::size_t i : positions) {
      (request.*question)()->add_keys(static_cast<std::uint32_t>(keys[i]));
    }
    tickets_.push_back(coordinator_.Ask(server, std::move(request)));
  }
  const auto tickets = tickets_;
  Await();
  std::vector<Answer> totals(keys.size());
  for (const auto& ticket : tickets) {
    const std::vector<std::size_t>& positions = by_server[ticket->server];
    const std::vector<Answer>& parts = (*ticket).*answers;
    if (parts.size() != positions.size()) {
      session_.Fail(wire::FromServer(coordinator_.servers().address(ticket->server),
                                     wire::Malformed("it has other keys than were asked for")));
    }
    for (std::size_t i = 0; i < positions.size(); ++i) totals[positions[i]].Add(parts[i]);
  }
  return totals;
}

std::vector<Norms> KeyAdmin::AverageNorms(std::span<const KeyId> keys, const Slices& slices) {
  const auto mine = [this](int server) {
    return coordinator_.elastic() ||  // No other rank can be counted on.
           server % coordinator_.size() == coordinator_.rank();
  };
  return AskAbout(keys, slices, mine, &v1::Request::mutable_measure,
                  &GrpcCoordinator::Ticket::norms);
}

std::vector<KeyProgress> KeyAdmin::Progress(std::span<const KeyId> keys, const Slices& slices) {
  const auto all = [](int /*server*/) { return true; };
  return AskAbout(keys, slices, all, &v1::Request::mutable_inspect,
                  &GrpcCoordinator::Ticket::progress);
}

void KeyAdmin::Fill(KeyId first, std::span<const NewKey> keys, std::span<const RemoteKey> placed,
                    GpuSet& gpus) {
  struct Window {
    v1::Request request;
    std::string values;
    std::size_t bytes = 0;  // With those that the server is to make.
  };
  std::map<int, Window> by_server;
  const auto send = [&](int server) {
    Window window = std::move(by_server.extract(server).mapped());
    tickets_.push_back(coordinator_.Ask(server, std::move(window.request),
                                        {wire::Piece::Owning(std::move(window.values))}));
    Await(kOpenFills);
  };
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const std::size_t width = DTypeSize(placed[i].dtype);
    std::vector<RemoteKey::Chunk> chunks = placed[i].chunks;
    std::ranges::stable_sort(chunks, {}, &RemoteKey::Chunk::index);  // So all servers are busy.
    for (const RemoteKey::Chunk& chunk : chunks) {
      auto& [request, values, bytes] = by_server[chunk.server];
      v1::Fill::Chunk& listed = *request.mutable_fill()->add_chunks();
      listed.set_key(static_cast<std::uint32_t>(first + i));
      listed.set_chunk(chunk.index);
      const std::size_t used = std::exchange(bytes, bytes + (chunk.size * width));
      if (const std::optional<Initializer>& initializer = keys[i].initializer) {
        listed.set_first_element(chunk.begin);
        listed.set_dealt_rows(keys[i].dealt_rows());
        *request.mutable_fill()->mutable_initializer() = wire::Encode(*initializer);
      } else {
        values.resize(bytes);
        gpus.Read(keys[i].value, chunk.begin * width, values.data() + used, chunk.size * width);
      }
      if (bytes >= wire::kMaxPayloadBytes) send(chunk.server);
    }
  }
  while (!by_server.empty()) send(by_server.begin()->first);
  Await();
}

}  // namespace gradkv
