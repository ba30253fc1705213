#include "client/runtime/call_queue.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "common/core/error.h"
#include "common/core/limits.h"

namespace gradkv {
namespace {

std::size_t CopiedBytes(Request::Kind kind, const Transfer& transfer) {
  if (kind != Request::Kind::kPush && kind != Request::Kind::kPushRows) return 0;
  return transfer.gradients.size() * transfer.gradients.front().bytes();
}

std::size_t ReducingBytes(const Call& call, const Transfer& transfer) {
  if (call.options.stage != Stage::kReduce || transfer.gradients.empty()) return 0;
  return transfer.gradients.size() * transfer.gradients.front().bytes();
}

}  // namespace

void CallQueue::AddLanes(std::size_t count) {
  const std::scoped_lock lock(mu_);
  lanes_.resize(lanes_.size() + count);
}

std::shared_ptr<Call> CallQueue::Add(Request request, Attachments attachments) {
  auto call = std::make_shared<Call>();
  call->kind = request.kind;
  call->options = request.options;
  call->accepted = std::chrono::steady_clock::now();
  call->unfinished = request.transfers.size();
  call->keys.reserve(request.transfers.size());

  const std::scoped_lock lock(mu_);
  if (refusing_) throw StoreClosed();
  call->sequence = next_sequence_++;
  unfinished_ += request.transfers.size();
  for (Transfer& transfer : request.transfers) {
    Lane& lane = lanes_[transfer.key];
    std::uint64_t& round = call->rows() ? lane.row_pushes : lane.pushes;
    if (call->pushes()) ++round;
    const Tensors& tensors = transfer.outs.empty() ? transfer.gradients : transfer.outs;
    if (!tensors.empty()) call->bytes += tensors.front().bytes();
    if (const std::size_t bytes = ReducingBytes(*call, transfer)) reducing_bytes_ += bytes;
    const std::size_t position = call->keys.size();
    call->keys.push_back(transfer.key);
    if (spare_.empty()) spare_.emplace_back();
    lane.operations.splice(lane.operations.end(), spare_, spare_.begin());
    Operation& operation = lane.operations.back();
    operation = {std::move(transfer), round, call, position, std::move(attachments[position])};
    if (!OpenFirst(lane)) {
      if (call->queued++ == 0) ++queued_calls_;
      queued_bytes_ += CopiedBytes(call->kind, operation.transfer);
    }
  }
  return call;
}

bool CallQueue::OpenFirst(Lane& lane) {
  if (lane.open || lane.operations.empty()) return false;
  Operation& first = lane.operations.front();
  if (first.call->rows() && !lane.running.empty()) return false;
  (first.call->rows() ? opened_rows_ : opened_).push_back(&first);
  return lane.open = true;
}

void CallQueue::OpenQueued(Lane& lane) {
  if (!OpenFirst(lane)) return;
  const Operation& next = lane.operations.front();
  if (--next.call->queued == 0) --queued_calls_;
  queued_bytes_ -= CopiedBytes(next.call->kind, next.transfer);
}

bool CallQueue::HasRoomFor(const Request& request) const {
  const std::scoped_lock lock(mu_);
  bool waits = false;
  std::size_t bytes = 0;
  for (const Transfer& transfer : request.transfers) {
    if (lanes_[transfer.key].operations.empty()) continue;
    waits = true;
    bytes += CopiedBytes(request.kind, transfer);
  }
  return !waits || (queued_calls_ < kMaxQueuedCalls &&
                    (bytes == 0 || queued_bytes_ + bytes <= kMaxQueuedBytes));
}

bool CallQueue::Idle(KeyId key) const {
  const std::scoped_lock lock(mu_);
  return lanes_[key].idle();
}

bool CallQueue::Settled(KeyId key) const {
  const std::scoped_lock lock(mu_);
  const auto reduces = [](const Operation& operation) {
    return operation.call->options.stage == Stage::kReduce;
  };
  return std::ranges::all_of(lanes_[key].running, reduces) &&
         std::ranges::all_of(lanes_[key].operations, reduces);
}

std::vector<Operation*> CallQueue::TakeOpened() {
  const std::scoped_lock lock(mu_);
  return std::exchange(opened_, {});
}

std::vector<Operation*> CallQueue::TakeOpenedRows() {
  const std::scoped_lock lock(mu_);
  return std::exchange(opened_rows_, {});
}

void CallQueue::Finish(const Operation& operation) {
  const std::scoped_lock lock(mu_);
  Lane& lane = lanes_[operation.transfer.key];
  if (const auto bytes = ReducingBytes(*operation.call, operation.transfer))
    reducing_bytes_ -= bytes;
  const auto passed =
      std::ranges::find(lane.running, &operation, [](const Operation& each) { return &each; });
  if (passed != lane.running.end()) {
    spare_.splice(spare_.end(), lane.running, passed);
  } else {
    spare_.splice(spare_.end(), lane.operations, lane.operations.begin());
    lane.open = false;
  }
  const std::shared_ptr<Call> call = std::exchange(spare_.back(), {}).call;
  if (spare_.size() > lanes_.size()) spare_.pop_back();
  OpenQueued(lane);
  --call->unfinished;
  --unfinished_;
}

void CallQueue::LetPass(const Operation& operation) {
  const std::scoped_lock lock(mu_);
  Lane& lane = lanes_[operation.transfer.key];
  lane.running.splice(lane.running.end(), lane.operations, lane.operations.begin());
  lane.open = false;
  OpenQueued(lane);
}

std::vector<CallQueue::OpenRound> CallQueue::OpenRounds(const std::vector<KeyId>& keys,
                                                        std::uint64_t sequence) const {
  const std::scoped_lock lock(mu_);
  std::vector<OpenRound> rounds;
  for (const KeyId key : keys) {
    for (const auto* const list : {&lanes_[key].operations, &lanes_[key].running}) {
      if (list->empty() || list->front().call->sequence > sequence) continue;
      rounds.push_back({key, list->front().round, list->front().call->rows()});
    }
  }
  return rounds;
}

std::vector<KeyId> CallQueue::BusyKeys() const {
  const std::scoped_lock lock(mu_);
  std::vector<KeyId> keys;
  for (KeyId key = 0; key < lanes_.size(); ++key) {
    if (!lanes_[key].idle()) keys.push_back(key);
  }
  return keys;
}

void CallQueue::Refuse() {
  const std::scoped_lock lock(mu_);
  refusing_ = true;
}

void CallQueue::Drop(const Error& cause) {
  const std::scoped_lock lock(mu_);
  for (Lane& lane : lanes_) {
    lane.operations.splice(lane.operations.begin(), lane.running);
    for (const Operation& operation : lane.operations) operation.call->lost = cause;
    lane.operations.clear();
  }
  opened_.clear();
  opened_rows_.clear();
}

bool GoesBefore(const Operation& a, const Operation& b) {
  if (a.call == b.call) return a.position < b.position;
  return std::tie(b.call->options.priority, a.call->sequence, a.position) <
         std::tie(a.call->options.priority, b.call->sequence, b.position);
}

}  // namespace gradkv
