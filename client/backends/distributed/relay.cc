#include "client/backends/distributed/relay.h"

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "client/backends/cpu_round/stager.h"
#include "common/core/hash.h"
#include "common/core/tensor.h"
#include "common/kernels/cpu/convert.h"
#include "proto/convert.h"

namespace gradkv {
namespace {

using v1::Part;
using v1::Result;

}  // namespace

// Whoever has asked for 16 bits on the wire gets them for a 16-bit key's sum too. One of float16
// may overflow, so that is rounded only as it leaves.
bool Relay::SumsWide(DType dtype) const {
  return dtype == DType::kFloat16 || (dtype == DType::kBFloat16 && !compression_.narrow());
}

void Relay::ReserveSum(RemoteKey& key, const LocalKey& local, Pool& pool) const {
  const bool wide = SumsWide(key.dtype);
  if (wide && !key.wide) key.wide = pool.Allocate(2 * local.own.bytes, Purpose::kStaging);
  if ((!wide || compression_.narrow()) && !key.value) {
    key.value = pool.Allocate(local.own.bytes, Purpose::kStaging);
  }
}

void Relay::ReserveCompressor(RemoteKey& key, const LocalKey& local, Pool& pool) const {
  if (!compression_.Covers(key.dtype) || local.own.bytes == 0 || key.compressor) return;
  key.compressor.emplace(compression_, local.own.bytes / sizeof(float), pool);
}

Relay::OpenCall& Relay::Begin(const Operation& operation, const LocalKey& local, std::size_t first,
                              std::size_t end) {
  unsent_.push_back(operation.transfer.key);
  return calls_[operation.transfer.key] = {
             &operation, &local, first, std::vector<bool>(end - first), end - first, {}};
}

bool Relay::Apply(const Work& work, CpuBatch& batch) {
  RemoteKey& key = keys_[work.operation.transfer.key];
  OpenCall& call = Begin(work.operation, work.key, key.first, key.end);
  call.outs.assign(work.outs.begin(), work.outs.end());
  if (work.value_needed) call.outs.push_back(key.value.data());
  call.carry = work.decision.carry;
  call.kind = work.decision.skips() || work.decision.action == Decision::Action::kApplyHeld
                  ? Part::KIND_PUSH_NOTHING
                  : Part::KIND_PUSH;
  if (key.compressor) {
    call.compressor = &*key.compressor;
    const Staging* const staging = StagingOf(work.operation);
    const bool exact = staging != nullptr && staging->exact;
    if (!work.gradients.empty() && !exact) call.kind = Part::KIND_PUSH_COMPRESSED;
  }
  if (work.gradients.size() == 1) call.gradient = work.gradients.front();
  if (call.gradient != nullptr && IsScattered(work.operation) && key.dtype != DType::kFloat32) {
    call.kind = Part::KIND_PUSH_FLOAT32;
  }
  if (work.gradients.size() <= 1) return false;

  const bool wide = SumsWide(key.dtype);
  Pass sum;
  sum.size = work.key.own.bytes / DTypeSize(key.dtype);
  sum.dtype = wide ? DType::kFloat32 : key.dtype;
  sum.gradient_dtype = key.dtype;
  call.gradient = sum.value = (wide ? key.wide : key.value).data();
  if (wide) call.kind = Part::KIND_PUSH_FLOAT32;
  batch.AddPass(sum, work.gradients, {});
  return false;
}

bool Relay::Pull(const Operation& operation, const LocalKey& key, CpuBatch& /*batch*/) {
  OpenCall& call = Begin(operation, key, 0, keys_[operation.transfer.key].chunks.size());
  for (const TensorView& out : operation.transfer.outs) call.outs.push_back(out.data);
  return false;
}

wire::Bytes Relay::Weights(const OpenCall& call, const RemoteKey& key,
                           const RemoteKey::Chunk& chunk) const {
  const std::size_t width = DTypeSize(key.dtype);
  const bool scattered = IsScattered(*call.operation);
  void* const weights = scattered ? call.outs.front() : call.operation->transfer.outs.front().data;
  const std::size_t offset = (chunk.begin * width) - (scattered ? call.local->own.offset : 0);
  return {Advance(weights, offset), chunk.size * width};
}

// Where the chunk's server can write its value itself: in an out, or else in this worker's own
// buffer. Empty if it cannot.
wire::Bytes Relay::PlaceFor(const OpenCall& call, const RemoteKey& key,
                            const RemoteKey::Chunk& chunk) const {
  const std::size_t width = DTypeSize(key.dtype);
  const auto in = [&](void* out) -> wire::Bytes {
    return {Advance(out, (chunk.begin - key.chunks[call.first].begin) * width), chunk.size * width};
  };
  const auto lent = [&](void* out) { return coordinator_.Lend(chunk.server, in(out)) != 0; };
  if (const auto out = std::ranges::find_if(call.outs, lent); out != call.outs.end())
    return in(*out);
  return !call.outs.empty() && key.value && lent(key.value.data()) ? in(key.value.data())
                                                                   : wire::Bytes();
}

// Gives the part the elements [begin, begin + size) of the gradient, in as few bytes as it may.
void Relay::Pack(const OpenCall& call, const RemoteKey& key, std::size_t begin, std::size_t size,
                 OutgoingPart& part) const {
  const bool wide = call.kind == Part::KIND_PUSH_FLOAT32;
  const std::size_t width = wide ? sizeof(float) : DTypeSize(key.dtype);
  part.kind = call.kind;
  part.tensor = {static_cast<const std::byte*>(call.gradient) + (begin * width), size * width};
  const std::span floats(reinterpret_cast<const float*>(part.tensor.data()), size);
  if (call.kind == Part::KIND_PUSH_COMPRESSED) {
    const std::optional<wire::Bytes> packed = call.compressor->Encode(floats, begin);
    part.tensor = packed.value_or(part.tensor);
    if (!packed) part.kind = Part::KIND_PUSH;
  } else if (wide && compression_.narrow() && wire::StaysFinite(floats, key.dtype)) {
    std::byte* const rounded = key.value.data() + (begin * DTypeSize(key.dtype));
    Convert(floats.data(), DType::kFloat32, rounded, key.dtype, size);
    part.tensor = {rounded, size * DTypeSize(key.dtype)};
    part.kind = Part::KIND_PUSH;
  }
}

void Relay::Launch(KeyId id, const OpenCall& call) {
  const RemoteKey& key = keys_[id];
  const Operation& operation = *call.operation;
  OutgoingPart part{.kind = call.kind, .key = static_cast<std::uint32_t>(id)};
  if (operation.call->pushes()) {
    part.round = operation.round;
    part.optimizer = operation.transfer.optimizer;
    part.stage = wire::Encode(operation.call->options.stage);
    part.carry = call.carry;
    part.wants_value = !call.outs.empty();
  }
  for (const auto& chunk : std::span(key.chunks).subspan(call.first, call.answered.size())) {
    part.chunk = chunk.index;
    if (call.gradient != nullptr) {
      Pack(call, key, chunk.begin - key.chunks[call.first].begin, chunk.size, part);
    }
    if (operation.call->pushes()) {
      part.gradient_at = coordinator_.Lend(chunk.server, part.tensor);
      part.value_at = coordinator_.Lend(chunk.server, PlaceFor(call, key, chunk));
    }
    if (operation.call->options.training_step && key.is_weights_source) {
      const wire::Bytes weights = Weights(call, key, chunk);
      part.weights_hash = HashBytes(weights.data(), weights.size());
    }
    coordinator_.servers().link(chunk.server).Queue(operation.call->options.priority, part);
  }
}

bool Relay::BeforeBatch(CpuBatch& batch) {
  while (!batch.Full()) {
    std::optional<GrpcCoordinator::Arrival> arrival = coordinator_.TakeResults();
    if (!arrival) break;
    try {
      for (const Result& result : arrival->message.results().results()) {
        Land(arrival->server, result, arrival->payload, batch);
      }
      arrival->payload.ExpectEnd();
    } catch (const Error& problem) {
      throw wire::FromServer(coordinator_.servers().address(arrival->server), problem);
    }
    held_.push_back(std::move(arrival->payload));
  }
  return !held_.empty();
}

void Relay::Land(int server, const Result& result, wire::Payload& payload, CpuBatch& batch) {
  const auto unasked = [] { return wire::Malformed("it has a result that nobody asked for"); };
  const auto found = calls_.find(result.key());
  if (found == calls_.end()) throw unasked();
  OpenCall& call = found->second;
  const RemoteKey& key = keys_[result.key()];
  const auto asked = std::span(key.chunks).subspan(call.first, call.answered.size());
  const auto place = [](const RemoteKey::Chunk& c) { return std::pair(c.server, c.index); };
  const auto chunk = std::ranges::lower_bound(asked, std::pair(server, result.chunk()), {}, place);
  if (chunk == asked.end() || place(*chunk) != std::pair(server, result.chunk()) ||
      call.answered[chunk - asked.begin()]) {
    throw unasked();
  }

  const bool training_step = call.operation->call->options.training_step;
  if (result.kind() == Result::KIND_SEND_WEIGHTS && training_step) {
    const OutgoingPart weights{.kind = Part::KIND_WEIGHTS,
                               .key = result.key(),
                               .chunk = result.chunk(),
                               .tensor = Weights(call, key, *chunk)};
    return coordinator_.servers().link(server).Queue(std::numeric_limits<int>::max(), weights);
  }
  if (result.placed()) {
    const wire::Bytes place = PlaceFor(call, key, *chunk);
    if (place.empty()) throw unasked();
    for (void* const out : call.outs) {
      std::byte* const to =
          Advance(out, (chunk->begin - asked.front().begin) * DTypeSize(key.dtype));
      if (to != place.data()) batch.AddCopy(to, place.data(), place.size());
    }
  } else if (result.kind() == Result::KIND_VALUE && call.compressor && compression_.narrow()) {
    call.compressor->AddValue(payload, chunk->begin - asked.front().begin, chunk->size, call.outs,
                              batch);
  } else if (result.kind() == Result::KIND_VALUE || result.kind() == Result::KIND_UNROUNDED) {
    const std::size_t width = DTypeSize(key.dtype);
    const std::size_t start = (chunk->begin - asked.front().begin) * width;
    payload.Read(chunk->size * width, [&](std::size_t offset, wire::Bytes run) {
      for (void* const out : call.outs) {
        batch.AddCopy(Advance(out, start + offset), run.data(), run.size());
      }
    });
  } else if (result.kind() == Result::KIND_SKIPPED && call.kind == Part::KIND_PUSH_NOTHING) {
    call.local->counters().skipped_round = call.operation->round;
  } else if (result.kind() != Result::KIND_APPLIED || !call.outs.empty()) {
    throw unasked();
  }
  call.answered[chunk - asked.begin()] = true;
  if (--call.unanswered == 0) answered_.push_back(result.key());
}

std::vector<KeyId> Relay::AfterBatch() {
  if (held_.empty() && unsent_.empty()) return {};
  held_.clear();
  for (const KeyId id : std::exchange(unsent_, {})) Launch(id, calls_.at(id));
  for (int server = 0; server < coordinator_.servers().size(); ++server) {
    coordinator_.servers().link(server).Flush();
  }
  for (const KeyId id : answered_) calls_.erase(id);
  return std::exchange(answered_, {});
}

// A clogged link holds back the others, and one silent server holds back every rank. Either way
// the healthy servers would name ranks that are not to blame, so their word comes last.
std::string Relay::Blame(KeyId key, std::uint64_t round) const {
  Servers& servers = coordinator_.servers();
  const auto call = calls_.find(key);
  std::set<int> awaited;
  for (std::size_t i = 0; call != calls_.end() && i < call->second.answered.size(); ++i) {
    if (!call->second.answered[i]) awaited.insert(keys_[key].chunks[call->second.first + i].server);
  }
  std::vector<int> clogged;
  std::vector<int> silent;
  std::string ranks;
  for (int server = 0; server < servers.size(); ++server) {
    if (servers.link(server).Clogged()) clogged.push_back(server);
    const std::optional<std::string> said = coordinator_.Stragglers(server, key, round);
    if (!said && awaited.contains(server)) silent.push_back(server);
    if (said && ranks.empty()) ranks = *said;
  }
  if (!clogged.empty()) return servers.Name(clogged);
  return silent.empty() ? ranks : servers.Name(silent);
}

}  // namespace gradkv
