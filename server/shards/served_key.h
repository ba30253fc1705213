#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/engine/round.h"
#include "common/engine/shard.h"
#include "gradkv/initializer.h"
#include "server/coordinator/membership.h"
#include "server/coordinator/wait.h"
#include "server/shards/served_rows.h"

namespace gradkv::server {

// A Result that is ready to go.
struct Answer {
  int rank;
  v1::Result::Kind kind;
  std::uint32_t key;
  std::uint64_t chunk;
  wire::Piece value = {};
  bool placed = false;
};

using Answers = std::vector<Answer>;

// A server's slice of a key, and its rounds. Each chunk is a shard with a lock of its own, so
// threads work on one key side by side. Thread-safe.
//
// A chunk has a *slot* for each source, in which its gradient waits for the others', since sums go
// in order whatever the order of arrival. So a push is never held back, and only a table's first
// allocates.
//
// In sync mode a value is sent from where it lies: it cannot change until its receiver has pushed
// again. In async mode it can, so it is sent from a copy in the receiver's slot. So is a value
// that is rounded for the wire. A compressed gradient is float32 again by the time it is in its
// slot.
//
// Inside a worker, that host's gradient is read where it lies, and its value is written in place.
//
// In an elastic attempt the slots are summed by a v1::Commit, and not by the last arrival.
class ServedKey : public std::enable_shared_from_this<ServedKey> {
 public:
  struct Layout {
    std::uint32_t id;
    std::string name;
    DType dtype;
    std::size_t elements;
    bool table = false;
    bool holds_average = false;
    std::size_t first_element = 0;
    bool is_state = false;
    std::size_t dealt_width = 0;
  };

  // All that the constructor would take from its pool.
  static std::size_t BytesNeeded(const Layout& layout, const Optimizer& rule, std::size_t sources);

  ServedKey(Layout layout, const Optimizer& rule, std::shared_ptr<Pool> pool,
            std::shared_ptr<const Membership> members);

  const Layout& layout() const { return layout_; }

  std::size_t num_chunks() const { return chunks_.size(); }

  void Fill(std::uint64_t index, wire::Payload& payload);
  void Fill(std::uint64_t index, const Initializer& initializer, std::uint64_t first_element,
            std::int64_t dealt_rows);

  // Takes one part of a message, and its tensor from the payload.
  void Take(int rank, const v1::Part& part, std::span<const Optimizer> optimizers,
            wire::Payload& payload, Answers& answers);

  // Answers what was held back only for a rank that has since left.
  void Release(Answers& answers);

  Norms AverageNorms();
  KeyProgress Progress();

  ServedRows& rows() { return rows_; }

  // For `rows`, which has checked the runs, and applies one round at a time.
  void CheckRule(const Optimizer& optimizer);
  void ApplyRuns(const RowTerms& terms, std::span<const RunMerger::Merged> runs);
  void ReadRun(Array array, std::size_t begin, std::size_t size, void* to);

  // As Shard's, with an entry for each chunk.
  using State = std::vector<Shard::State>;
  State Reserve(const Optimizer& rule);
  void Reset(const Optimizer& rule, State reserved);
  void Extend(State reserved);

  std::optional<Clock::time_point> waiting_since() const;  // Cheap, unlike the next.
  std::optional<Wait> Waiting();
  std::uint64_t rounds() const { return rounds_ + rows_.rounds(); }
  std::uint64_t max_staleness() const { return max_staleness_; }

 private:
  // A source's latest push of a chunk.
  struct LatestPush {
    Optimizer optimizer;
    std::uint64_t round = 0;
    std::uint64_t version_seen = 0;
    double carry = 0;
    int rank = 0;
    v1::Part::Kind kind = v1::Part::KIND_PUSH_NOTHING;  // Of what is in its slot.
    Stage stage = Stage::kWhole;
    bool wants_value = false;
    bool open = false;              // Not yet answered.
    std::uint64_t gradient_at = 0;  // If the gradient is lent, and so not in its slot.
    std::uint64_t value_at = 0;
    bool staged = false;  // A commit may take it.
  };

  struct Chunk {
    std::mutex mu;
    std::optional<Shard> shard;
    Optimizer rule;
    std::uint64_t index = 0;
    std::size_t size = 0;
    std::span<LatestPush> pushes;  // By source.
    bool filled = false;
    bool sent_rounded = false;    // Workers have its value, but only in 16 bits.
    std::uint64_t row_steps = 0;  // Those of the key's that its shard has counted.
    std::uint64_t version = 0;    // Rounds closed, or in async mode pushes applied.
    Arrivals arrivals;            // In sync mode.

    std::optional<int> weights_source;  // The rank whose weights this round starts from.
    std::uint64_t weights_hash = 0;
    bool awaits_weights = false;

    std::uint64_t committed = 0;  // The number of its last commit,
    bool skipped = false;         // and what came of that.
  };

  static std::size_t RecordBytes(std::size_t chunks, std::size_t sources);

  Chunk& Find(std::uint64_t index);
  std::size_t ValueBytes(const Chunk& chunk) const;
  std::unique_lock<std::mutex> LockFilled(Chunk& chunk) const;
  std::unique_lock<std::mutex> LockUnfilled(Chunk& chunk) const;
  void CheckRule(const Chunk& chunk, const Optimizer& optimizer) const;
  void ReserveSlots();
  std::byte* Slot(const Chunk& chunk, std::size_t source);
  const std::byte* Gradient(const Chunk& chunk, std::size_t source);
  void PlaceValue(const Chunk& chunk, const LatestPush& latest, server::Answer& answer) const;
  static std::span<float> Floats(const Chunk& chunk);
  void SendValue(Chunk& chunk, int rank, std::optional<DType> narrow, Answers& answers);
  void SendAverage(Chunk& chunk, int rank, Answers& answers);
  void Expand(Chunk& chunk, std::size_t source, const std::byte* packed);
  bool Edited(const Chunk& chunk) const;
  void TakeWeights(Chunk& chunk, wire::Payload& payload);
  void Accept(Chunk& chunk, int rank, const v1::Part& part, const Optimizer& optimizer,
              wire::Payload& payload);
  void Answer(Chunk& chunk, LatestPush& latest, bool skipped, Answers& answers);

  // Its gradients are in the slots of `count` sources, from `first` on. An average is over
  // `workers`.
  void RunRound(Chunk& chunk, Decision decision, const Optimizer& optimizer, int workers,
                std::size_t first, std::size_t count);
  void Widen(Chunk& chunk, std::size_t source);
  static void CountRowSteps(Chunk& chunk, std::uint64_t row_steps);
  void CloseRound(Chunk& chunk, Answers& answers);
  void ApplyAlone(Chunk& chunk, std::size_t source);
  void ReleaseHeld(Chunk& chunk, Answers& answers);

  // In served_key_commits.cc.
  void TakeElastic(Chunk& chunk, int rank, const v1::Part& part,
                   std::span<const Optimizer> optimizers, wire::Payload& payload, Answers& answers);
  Decision DecideCommit(const Chunk& chunk, const LatestPush& asked,
                        const v1::Commit& commit) const;
  void CloseCommit(Chunk& chunk, const LatestPush& asked, const v1::Commit& commit);

  const Layout layout_;
  const std::shared_ptr<Pool> pool_;
  const std::shared_ptr<const Membership> members_;
  const bool async_;
  const std::optional<DType> narrow_;  // Of the values that answer pushes, if they are rounded.

  // The records come from the pool too, so that the limit bounds a job of many tiny keys.
  Buffer records_;
  std::mutex slots_mu_;
  Buffer slots_;
  std::atomic<bool> has_slots_ = false;
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::vector<LatestPush> pushes_;
  std::pmr::vector<Chunk> chunks_;

  // A round of rows is a step of every chunk, but tells only those that it touches.
  ServedRows rows_;
  std::atomic<std::uint64_t> row_steps_ = 0;
  std::atomic<bool> rows_had_momentum_ = false;

  std::atomic<std::size_t> open_pushes_ = 0;
  std::atomic<Clock::time_point> last_push_;
  std::atomic<std::uint64_t> rounds_ = 0;
  std::atomic<std::uint64_t> max_staleness_ = 0;
};

}  // namespace gradkv::server
