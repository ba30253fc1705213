#include "client/backends/device_hosts/grpc_rows.h"

#include <cstring>
#include <string>
#include <utility>

#include "client/backends/device_hosts/row_selection.h"
#include "common/core/tensor.h"
#include "proto/convert.h"

namespace gradkv {

void GrpcRows::Send(const Operation& operation) {
  const RowBlock& block = static_cast<const StagedRows&>(*operation.attachment).block();
  const DeviceKey& key = parts_.keys[operation.transfer.key];
  const std::size_t width = DTypeSize(DTypeOf(block.terms.array(), key.dtype));
  v1::PeerMessage message;
  v1::PeerMessage::RowPush& push = *message.mutable_row_push();
  push.set_round(operation.round);
  push.set_measures(block.terms.measures);
  *push.mutable_optimizer() = wire::Encode(block.terms.optimizer);
  if (block.terms.overwrites) push.set_overwrites(wire::Encode(*block.terms.overwrites));
  if (block.terms.steps) push.set_steps(*block.terms.steps);
  for (int rank = 0; rank < coordinator_.size(); ++rank) {
    RowSelection theirs(operation.transfer.key, block.rows(), key.RangeOf(parts_.ring, rank));
    std::string data;
    for (const std::size_t position : theirs.positions) {
      data.append(reinterpret_cast<const char*>(block.data()) + (position * width),
                  theirs.rows.width() * width);
    }
    *push.mutable_rows() = std::move(theirs.rows);
    coordinator_.mail().Post(rank, message, std::move(data));
  }
}

void GrpcRows::Receive(const Mail::Letter& letter) {
  if (letter.message.has_rows_applied()) {
    const v1::PeerMessage::RowsApplied& applied = letter.message.rows_applied();
    arrived_[applied.key()].applied_round[letter.from] = applied.round();
  }
  if (!letter.message.has_row_push()) return;
  const v1::PeerMessage::RowPush& push = letter.message.row_push();
  RowTerms terms{wire::Decode(push.optimizer())};
  if (push.has_overwrites()) terms.overwrites = wire::Decode(push.overwrites());
  if (push.has_steps()) terms.steps = push.steps();
  terms.measures = push.measures();
  const Rows rows = ToRows(push.rows());
  const std::size_t offset = RowBlock::RowsOffset(rows.ids.size());
  const Tensor& block = arrived_[push.rows().key()].blocks[letter.from] =
      NewHostTensor({static_cast<std::int64_t>(offset + letter.data.size())}, DType::kUInt8);
  RowBlock::Write(static_cast<std::byte*>(block.data), terms, rows);
  std::memcpy(Advance(block.data, offset), letter.data.data(), letter.data.size());
}

bool GrpcRows::Progress() {
  bool worked = false;
  for (const Operation* const operation : parts_.session.queue().TakeOpenedRows()) {
    Send(*operation);
    open_.push_back(operation);
    worked = true;
  }
  std::erase_if(open_, [&](const Operation* operation) {
    const KeyId key = operation->transfer.key;
    if (!Awaited(key, operation->round).empty()) return false;
    worked = true;
    if (parts_.rows.descriptor(key, 0).applied_round < operation->round) {
      Apply(key, operation->round);
      return false;
    }
    parts_.session.queue().Finish(*operation);
    return true;
  });
  return worked;
}

void GrpcRows::Apply(KeyId key, std::uint64_t round) {
  std::vector<const RowBlock*> blocks;
  std::size_t bytes = 0;
  for (const auto& [rank, block] : arrived_[key].blocks) {
    blocks.push_back(static_cast<const RowBlock*>(block.data));
    bytes += block.bytes();
  }
  parts_.rows.ApplyRound(key, round, blocks, bytes);
  arrived_[key].blocks.clear();
  parts_.rows.descriptor(key, 0).applied_round = round;
  v1::PeerMessage message;
  message.mutable_rows_applied()->set_key(static_cast<std::uint32_t>(key));
  message.mutable_rows_applied()->set_round(round);
  coordinator_.mail().PostToAll(message);
}

std::vector<int> GrpcRows::Awaited(KeyId key, std::uint64_t round) {
  Arrived& arrived = arrived_[key];
  const bool applied = parts_.rows.descriptor(key, 0).applied_round >= round;
  return RanksBehind(round, coordinator_.size(), [&](int rank) {
    return applied ? arrived.applied_round[rank] : round * arrived.blocks.count(rank);
  });
}

Stall GrpcRows::Explain(KeyId key, std::uint64_t round) {
  Stall stall{DescribeRowRound(parts_.keys[key].name, round), Awaited(key, round)};
  std::erase(stall.missing, coordinator_.rank());
  return stall;
}

}  // namespace gradkv
