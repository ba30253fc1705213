#include "client/backends/device_hosts/grpc_reads.h"

#include <array>
#include <cstring>
#include <utility>

#include "client/runtime/exit_hold.h"
#include "common/core/tensor.h"
#include "common/core/thread.h"
#include "proto/convert.h"

namespace gradkv {
namespace {

// `read` fills in this worker's parts of the rows.
void Answer(Mail& mail, const Mail::Letter& request, const DeviceKey& key,
            const std::function<void(Array, float unwritten, const Rows&, void* out)>& read) {
  const v1::PeerMessage::RowRead& asked = request.message.read();
  const Array array = wire::Decode(asked.array());
  const Rows rows = ToRows(asked.rows());
  std::string data(rows.size() * DTypeSize(DTypeOf(array, key.dtype)), '\0');
  v1::PeerMessage message;
  message.mutable_answer()->set_id(asked.id());
  try {
    read(array, asked.unwritten(), rows, data.data());
  } catch (const Error& error) {
    *message.mutable_answer()->mutable_refusal() = wire::Encode(error);
  }
  mail.Post(request.from, message, std::move(data));
}

void AnswerFromHost(GrpcCoordinator& coordinator, const Mail::Letter& request, const DeviceKey& key,
                    DeviceKey::Range range) {
  Answer(coordinator.mail(), request, key,
         [&](auto... what) { key.ReadSpilled(*coordinator.host().heap(), 0, range, what...); });
}

KeyId KeyOf(const Mail::Letter& request) { return request.message.read().rows().key(); }

}  // namespace

std::shared_ptr<GrpcReads::Fetch> GrpcReads::Ask(KeyId key, Array array, float unwritten,
                                                 const Rows& rows) {
  auto fetch = std::make_shared<Fetch>();
  for (int rank = 0; rank < coordinator_.size(); ++rank) {
    RowSelection theirs(key, rows, parts_.keys[key].RangeOf(parts_.ring, rank));
    if (!theirs.positions.empty()) fetch->asked.emplace(rank, std::move(theirs));
  }
  v1::PeerMessage message;
  v1::PeerMessage::RowRead& read = *message.mutable_read();
  if (const std::scoped_lock lock(mu_); !fetch->asked.empty()) {
    read.set_id(next_id_++);
    fetches_[read.id()] = fetch;
  }
  read.set_array(wire::Encode(array));
  read.set_unwritten(unwritten);
  read.set_batches(schedule_.batches_taken());
  for (const auto& [rank, theirs] : fetch->asked) {
    *read.mutable_rows() = theirs.rows;
    coordinator_.mail().Post(rank, message);
  }
  return fetch;
}

void GrpcReads::Receive(Mail::Letter letter) {
  if (letter.message.has_read()) return requests_.push_back(std::move(letter));
  const v1::PeerMessage::RowAnswer& answer = letter.message.answer();
  const std::scoped_lock lock(mu_);
  Fetch& fetch = *fetches_.at(answer.id());
  fetch.answers[letter.from] = std::move(letter.data);
  if (answer.has_refusal()) fetch.refusal = wire::Decode(answer.refusal());
  if (fetch.answers.size() == fetch.asked.size()) fetches_.erase(answer.id());
}

std::vector<int> GrpcReads::Awaited(const Fetch& fetch) {
  const std::scoped_lock lock(mu_);
  std::vector<int> ranks;
  for (const auto& [rank, theirs] : fetch.asked) {
    if (!fetch.answers.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void GrpcReads::Read(const RowRequest& request, const Rows& rows, std::size_t /*bytes*/,
                     void* out) {
  std::shared_ptr<Fetch> fetch;
  if (const auto pause = parts_.session.Pause()) {
    fetch = Ask(request.key, request.array, InitialValue(request.array, request.optimizer), rows);
  }
  // A rank that has left still answers, so it is not missing, and the wait is in no deadlock.
  const auto stalls = [&] {
    return std::vector{Stall{request.label, {}, NameRanks(Awaited(*fetch))}};
  };
  parts_.session.Wait(
      {.reached = [&] { return Awaited(*fetch).empty(); }, .stalls = stalls, .expires = true});
  if (fetch->refusal) throw Error(*fetch->refusal);

  const auto pause = parts_.session.Pause();
  const DeviceKey& key = parts_.keys[request.key];
  const std::size_t width = DTypeSize(DTypeOf(request.array, key.dtype));
  for (const auto& [rank, theirs] : fetch->asked) {
    const auto [begin, end] = key.RangeOf(parts_.ring, rank);
    const Rows sent = ToRows(theirs.rows);
    const char* const data = fetch->answers[rank].data();
    ForEachRun(sent, begin, end, [&, &positions = theirs.positions](const Run& run) {
      const std::size_t position =
          positions[run.position / sent.width] + (run.position % sent.width);
      std::memcpy(Advance(out, position * width), data + (run.position * width), run.size * width);
    });
  }
}

std::optional<std::vector<const std::byte*>> GrpcReads::SpilledValue(KeyId key) {
  constexpr std::array<std::int64_t, 1> kOneRow = {0};
  std::shared_ptr<Fetch>& fetch = values_[key];
  if (!fetch) fetch = Ask(key, Array::kValue, 0, {0, parts_.keys[key].size, kOneRow});
  if (!Awaited(*fetch).empty()) return std::nullopt;
  last_value_ = std::move(values_.extract(key).mapped());
  if (last_value_->refusal) throw Error(*last_value_->refusal);
  std::vector<const std::byte*> parts(static_cast<std::size_t>(coordinator_.size()));
  for (const auto& [rank, data] : last_value_->answers) {
    parts[rank] = reinterpret_cast<const std::byte*>(data.data());
  }
  return parts;
}

bool GrpcReads::Serve(const std::function<bool()>& settled) {
  return std::erase_if(requests_, [&](const Mail::Letter& request) {
           const KeyId id = KeyOf(request);
           const DeviceKey& key = parts_.keys.at(id);
           if (schedule_.spilled()) {
             AnswerFromHost(coordinator_, request, key,
                            key.RangeOf(parts_.ring, coordinator_.rank()));
             return true;
           }
           if (schedule_.batches_taken() < request.message.read().batches() || !settled())
             return false;
           Answer(coordinator_.mail(), request, key,
                  [&](auto... what) { parts_.rows.Read(id, what...); });
           return true;
         }) > 0;
}

void GrpcReads::ServeAfterLeaving(std::deque<DeviceKey> keys) {
  // The session owns the coordinator, and the heap that has the spilled arrays.
  struct Remains {
    std::shared_ptr<Session> session;
    std::deque<DeviceKey> keys;
    std::vector<DeviceKey::Range> ranges;
    std::deque<Mail::Letter> letters;
  };
  const auto remains = std::make_shared<Remains>(
      Remains{parts_.session.shared_from_this(), std::move(keys), {}, std::move(requests_)});
  for (const DeviceKey& key : remains->keys) {
    remains->ranges.push_back(key.RangeOf(parts_.ring, coordinator_.rank()));
  }
  StartThread([remains, &coordinator = coordinator_] {
    ShmCoordinator& group = coordinator.host();
    try {
      while (!group.failed() && !coordinator.servers().dismissed()) {
        const std::uint32_t seen = group.wakeups();
        std::ranges::move(coordinator.mail().Take(), std::back_inserter(remains->letters));
        for (const Mail::Letter& letter : std::exchange(remains->letters, {})) {
          if (!letter.message.has_read()) continue;
          AnswerFromHost(coordinator, letter, remains->keys.at(KeyOf(letter)),
                         remains->ranges.at(KeyOf(letter)));
        }
        group.Sleep(seen, kWaitTick);
      }
    } catch (const std::exception& problem) {
      coordinator.Fail(AsError(problem));
    }
    coordinator.servers().Leave();
  }).detach();
  HoldExitFor(remains);
}

}  // namespace gradkv
