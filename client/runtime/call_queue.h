#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "client/runtime/gpu_set.h"
#include "gradkv/backend.h"

namespace gradkv {

// Where the work of a stream-ordered call ends on the GPUs. It is complete once all is issued.
struct CallEnds {
  Fence gradients;             // Their last reads.
  std::vector<Fence> entries;  // By position.
  Fence all;
};

// A request that was accepted.
struct Call {
  Request::Kind kind = Request::Kind::kPushPull;
  CallOptions options;
  std::uint64_t sequence = 0;
  std::vector<KeyId> keys;
  std::size_t bytes = 0;  // Of one tensor for each key.
  std::chrono::steady_clock::time_point accepted;

  std::atomic<std::size_t> unfinished = 0;
  std::atomic<std::size_t> issued = 0;  // Operations that GPUs have been given.
  std::optional<CallEnds> ends;
  std::size_t queued = 0;     // Operations that wait behind others. The queue's lock guards it.
  std::optional<Error> lost;  // Set when a failed store closes.

  bool pushes() const { return kind != Request::Kind::kPull; }
  bool rows() const { return kind == Request::Kind::kPushRows; }
};

// What a backend keeps with an operation, such as copies of its tensors.
class Attachment {
 public:
  virtual ~Attachment() = default;
};

using Attachments = std::vector<std::unique_ptr<Attachment>>;

// One key's part in a call.
struct Operation {
  Transfer transfer;
  std::uint64_t round = 0;  // The one that it pushes to, or pulls. Rows count their own.
  std::shared_ptr<Call> call;
  std::size_t position = 0;  // In its call.
  std::unique_ptr<Attachment> attachment;
};

// Orders a worker's calls. Each key has a *lane*, in which one operation is open and the others
// wait their turn. Lanes never hold each other up, so workers may push keys in any order.
// Thread-safe.
class CallQueue {
 public:
  struct OpenRound {
    KeyId key;
    std::uint64_t round;
    bool rows;
  };

  void AddLanes(std::size_t count);

  // `attachments` has one entry for each transfer.
  std::shared_ptr<Call> Add(Request request, Attachments attachments);

  // False if the request would have to wait behind others, and too much does already.
  bool HasRoomFor(const Request& request) const;
  bool Idle(KeyId key) const;
  bool Settled(KeyId key) const;  // Nothing but Stage::kReduce is left.
  std::size_t reducing_bytes() const { return reducing_bytes_; }  // Of gradients that wait in one.
  bool Empty() const { return unfinished_ == 0; }

  // The operations that have opened since the last look. Each lives until it is finished.
  std::vector<Operation*> TakeOpened();
  std::vector<Operation*> TakeOpenedRows();
  void Finish(const Operation& operation);

  // Opens the lane's next operation although this one is still running, unless that is of rows.
  // The exchange must keep the two in order.
  void LetPass(const Operation& operation);

  // The rounds that the first operations of these lanes wait for, up to call `sequence`.
  std::vector<OpenRound> OpenRounds(const std::vector<KeyId>& keys, std::uint64_t sequence) const;
  std::vector<KeyId> BusyKeys() const;

  // Add throws from now on.
  void Refuse();

  // Ends every unfinished call with `cause`.
  void Drop(const Error& cause);

 private:
  struct Lane {
    std::list<Operation> running;  // Those that have let others pass.
    std::list<Operation> operations;
    bool open = false;  // The first of `operations` is.
    std::uint64_t pushes = 0;
    std::uint64_t row_pushes = 0;

    bool idle() const { return running.empty() && operations.empty(); }
  };

  bool OpenFirst(Lane& lane);
  void OpenQueued(Lane& lane);

  mutable std::mutex mu_;
  std::deque<Lane> lanes_;
  std::list<Operation> spare_;  // Empty nodes, which save an allocation for each key of a call.
  std::vector<Operation*> opened_;
  std::vector<Operation*> opened_rows_;
  std::atomic<std::size_t> unfinished_ = 0;
  std::atomic<std::size_t> reducing_bytes_ = 0;
  std::uint64_t next_sequence_ = 0;
  std::size_t queued_calls_ = 0;
  std::size_t queued_bytes_ = 0;
  bool refusing_ = false;
};

// Larger priorities first, then the order of the calls, and of the keys in each.
bool GoesBefore(const Operation& a, const Operation& b);

}  // namespace gradkv
