#include "client/backends/distributed/remote_rows.h"

#include <algorithm>
#include <array>
#include <utility>

#include "proto/contract.h"
#include "proto/convert.h"

namespace gradkv {
namespace {

// Replies are copies on the server, so a large read asks for a part at a time.
constexpr std::size_t kOpenBytesPerServer = 4 * wire::kMaxPayloadBytes;

// The runs of one message.
struct Bundle {
  int server;
  std::size_t number;  // Among those for that server.
  std::vector<Run> runs = {};
  std::size_t bytes = 0;
  bool last = true;

  void Describe(KeyId key, Array array, v1::Runs& message) const {
    message.set_key(static_cast<std::uint32_t>(key));
    message.set_array(wire::Encode(array));
    for (const Run& run : runs) {
      message.add_begins(run.begin);
      message.add_sizes(static_cast<std::uint32_t>(run.size));
    }
  }
};

// At least one for each slice. Servers take turns, so that all are busy from the start.
std::vector<Bundle> CutIntoBundles(const Rows& rows, const std::vector<Slice>& slices, DType dtype,
                                   Array array) {
  const std::size_t chunk = wire::ChunkElements(DTypeSize(dtype));
  const std::size_t width = DTypeSize(DTypeOf(array, dtype));
  std::vector<Bundle> bundles;
  for (const Slice& slice : slices) {
    bundles.push_back({slice.owner, 0});
    ForEachRun(rows, slice.begin, slice.end(), [&](Run run) {
      while (run.size > 0) {
        const std::size_t size = std::min(run.size, chunk - (run.begin % chunk));
        if (Bundle& full = bundles.back(); full.bytes + (size * width) > wire::kMaxPayloadBytes ||
                                           full.runs.size() == wire::kMaxRunsPerMessage) {
          full.last = false;
          bundles.push_back({slice.owner, full.number + 1});
        }
        bundles.back().runs.push_back({run.begin, size, run.position});
        bundles.back().bytes += size * width;
        run = {run.begin + size, run.size - size, run.position + size};
      }
    });
  }
  std::ranges::stable_sort(bundles, {}, &Bundle::number);
  return bundles;
}

}  // namespace

RemoteRows::Push RemoteRows::Send(const Operation& operation) {
  const KeyId id = operation.transfer.key;
  const RemoteKey& key = remote_keys_[id];
  const RowBlock& block = static_cast<const StagedRows&>(*operation.attachment).block();
  const Array array = block.terms.array();
  const std::size_t width = DTypeSize(DTypeOf(array, key.dtype));
  Push push{&operation, {}};
  for (const Bundle& bundle : CutIntoBundles(block.rows(), key.slices, key.dtype, array)) {
    v1::Request request;
    v1::PushRows& message = *request.mutable_push_rows();
    bundle.Describe(id, array, *message.mutable_runs());
    message.set_round(operation.round);
    message.set_more(!bundle.last);
    message.set_measures(block.terms.measures);
    if (!block.terms.overwrites) *message.mutable_optimizer() = wire::Encode(block.terms.optimizer);
    if (block.terms.steps) message.set_steps(*block.terms.steps);
    std::string payload;  // Rows are too short to be worth a slice each.
    payload.reserve(bundle.bytes);
    for (const Run& run : bundle.runs) {
      payload.append(reinterpret_cast<const char*>(block.data()) + (run.position * width),
                     run.size * width);
    }
    push.tickets.push_back(coordinator_.Ask(bundle.server, std::move(request),
                                            {wire::Piece::Owning(std::move(payload))}));
  }
  return push;
}

Exchange::Outcome RemoteRows::Progress() {
  bool worked = false;
  for (const Operation* const operation : session_.queue().TakeOpenedRows()) {
    pushes_.emplace(operation->transfer.key, Send(*operation));
    worked = true;
  }
  for (auto it = pushes_.begin(); it != pushes_.end();) {
    auto& [operation, tickets] = it->second;
    std::erase_if(tickets, [](const auto& ticket) { return ticket->answered.load(); });
    if (!tickets.empty()) {
      ++it;
      continue;
    }
    session_.queue().Finish(*operation);
    it = pushes_.erase(it);
    worked = true;
  }
  return worked ? Outcome::kWorked : Outcome::kIdle;
}

// A silent server holds back every rank, so the others' word on ranks comes last.
Stall RemoteRows::Explain(KeyId key, std::uint64_t round) {
  Stall stall{DescribeRowRound(keys_[key].name, round), {}};
  const auto push = pushes_.find(key);
  if (push == pushes_.end()) return stall;
  for (const auto& ticket : push->second.tickets) {
    const std::optional<std::string> ranks = coordinator_.RowStragglers(ticket->server, key);
    stall.elsewhere = ranks.value_or(coordinator_.servers().Name(std::array{ticket->server}));
    if (!ranks) break;
  }
  return stall;
}

void RemoteRows::Read(std::span<const RowRead> reads) {
  std::vector<std::pair<const RowRead*, Bundle>> bundles;
  for (const RowRead& read : reads) {
    auto pause = session_.Pause();
    const std::vector<Slice> slices = remote_keys_[read.request.key].slices;
    const DType dtype = remote_keys_[read.request.key].dtype;
    pause.unlock();
    for (Bundle& bundle : CutIntoBundles(read.rows, slices, dtype, read.request.array)) {
      if (!bundle.runs.empty()) bundles.emplace_back(&read, std::move(bundle));
    }
  }

  std::deque<std::shared_ptr<const GrpcCoordinator::Ticket>> tickets;
  std::vector<std::size_t> open_bytes(coordinator_.servers().size());
  auto unasked = bundles.begin();
  for (const auto& [read, bundle] : bundles) {
    for (; unasked != bundles.end() && open_bytes[unasked->second.server] < kOpenBytesPerServer;
         ++unasked) {
      const auto& [its_read, next] = *unasked;
      v1::Request message;
      next.Describe(its_read->request.key, its_read->request.array, *message.mutable_pull_rows());
      tickets.push_back(coordinator_.Ask(next.server, std::move(message)));
      open_bytes[next.server] += next.bytes;
    }
    const GrpcCoordinator::Ticket& ticket = *tickets.front();
    session_.Wait(coordinator_.AnswerTo(ticket, read->request.label));
    open_bytes[bundle.server] -= bundle.bytes;
    const std::size_t width = read->bytes / read->rows.size();
    wire::Payload payload = ticket.payload;
    if (payload.left() != bundle.bytes) {
      session_.Fail(wire::FromServer(coordinator_.servers().address(bundle.server),
                                     wire::Malformed("it has other rows than were asked for")));
    }
    for (const Run& run : bundle.runs) {
      payload.CopyTo(Advance(read->out, run.position * width), run.size * width);
    }
    tickets.pop_front();
  }
}

}  // namespace gradkv
