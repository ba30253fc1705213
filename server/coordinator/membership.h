#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/engine/completion.h"
#include "proto/compression.h"
#include "server/coordinator/loans.h"
#include "server/coordinator/peer.h"
#include "server/coordinator/wait.h"

namespace gradkv::server {

// Who takes part in an attempt, and on what terms. Its owner locks while ranks are still being
// admitted. After that only departures change it, and threads may share it. In an elastic attempt
// ranks also come back, under the owner's lock and that of the rank's stream.
class Membership {
 public:
  // Throws for a Hello that makes no sense by itself.
  static void Check(const v1::Hello& hello);

  Membership(const v1::Hello& first, bool in_worker);

  // Throws, and admits nobody, if the rank is taken or its terms differ from the first's.
  void Admit(const v1::Hello& hello, const std::shared_ptr<Peer>& peer);
  void Remove(int rank, bool stays);  // It has said goodbye. See v1::Goodbye.

  // For an elastic attempt, whose first server alone knows who the members are.
  bool elastic() const { return terms_.min_workers() > 0; }
  bool decides() const { return terms_.server_index() == 0; }
  bool is_member(int rank) const { return by_rank_[rank].taken && !by_rank_[rank].joining; }
  bool is_taken(int rank) const { return by_rank_[rank].taken; }
  int CountMembers() const;
  void Promote(int rank);  // From joining to member.
  void Drop(int rank, const char* what, const std::optional<Error>& cause);  // It frees the rank.

  // What belongs to one stream of a rank. Its lock is held for each of that stream's messages.
  struct Stream {
    std::mutex mu;
    std::atomic<const Peer*> peer = nullptr;
    std::uint64_t number = 0;  // Among the rank's.
    v1::Commit commit;
  };
  Stream& stream(int rank) { return by_rank_[rank].stream; }
  const Stream& stream(int rank) const { return by_rank_[rank].stream; }

  const v1::Hello& terms() const { return terms_; }
  bool in_worker() const { return in_worker_; }
  Loans& loans() { return loans_; }
  const Loans& loans() const { return loans_; }
  bool async() const { return async_; }
  const wire::Compression& compression() const { return compression_; }
  int size() const { return static_cast<int>(by_rank_.size()); }
  bool full() const { return !sources_.empty(); }
  std::vector<int> Absent() const;  // Those that have yet to join.
  bool left(int rank) const { return by_rank_[rank].left; }
  bool stays(int rank) const { return by_rank_[rank].stays; }
  const std::string& address(int rank) const { return by_rank_[rank].address; }
  bool any_left() const { return departures_ > 0; }
  int remaining() const { return size() - departures_; }

  // In async mode a rank that has left holds nobody back. In sync mode it would have to push.
  template <typename RoundOf>
  auto Track(RoundOf round_of) const {
    const bool bounded = !async_ || terms_.has_staleness();
    return StalenessTracker(
        size(), bounded ? std::optional<std::uint64_t>(terms_.staleness()) : std::nullopt,
        [this, round_of](int rank) { return async_ && left(rank) ? kEveryRound : round_of(rank); });
  }

  // The ranks of each, in order.
  const std::vector<std::vector<int>>& sources() const { return sources_; }
  int source_of(int rank) const { return by_rank_[rank].source; }

  // `store "0" of job "x"`, and `server host:port` as the workers know it.
  const std::string& store() const { return store_; }
  const std::string& server() const { return server_; }

  Error NoRoomFor(std::string_view what) const;

  void Send(int rank, const v1::ServerMessage& message, std::span<const wire::Piece> payload = {});
  void SendToAll(const v1::ServerMessage& message, std::span<const wire::Piece> payload = {});
  void EndAll(const std::optional<Error>& failure) const;

  // Throws if more waits for the rank than one that reads could have asked for.
  void CheckReading(int rank, std::size_t chunks) const;

  void CountReceived(std::size_t bytes) { received_bytes_ += bytes; }
  void Describe(v1::StatusReply::Job& job) const;

 private:
  struct Member {
    bool taken = false;
    std::atomic<bool> left = false;
    bool stays = false;
    std::weak_ptr<Peer> peer;
    std::string address;
    std::string host;
    int source = 0;
    bool joining = false;
    Stream stream;
  };

  struct Change {
    int rank;
    const char* what;
    Clock::time_point when;
  };

  void CheckTerms(const v1::Hello& hello) const;
  void FormSources();
  void Note(int rank, const char* what);

  const v1::Hello terms_;
  const bool in_worker_;
  const bool async_;
  const wire::Compression compression_;
  const std::string store_;
  const std::string server_;
  Loans loans_;
  std::vector<Member> by_rank_;
  int admitted_ = 0;
  std::vector<std::vector<int>> sources_;
  std::atomic<int> departures_ = 0;
  std::deque<Change> changes_;
  std::uint64_t drops_ = 0;
  std::uint64_t joins_ = 0;
  std::atomic<std::uint64_t> received_bytes_ = 0;
  std::atomic<std::uint64_t> sent_bytes_ = 0;
};

}  // namespace gradkv::server
