#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/runtime/grpc/mail.h"
#include "client/runtime/grpc/servers.h"
#include "client/runtime/session.h"

namespace gradkv {

// A store's workers as seen through its servers, with a group for those that sum on this host. It
// sorts what the servers send, and notifies the worker of whatever may end a wait.
class GrpcCoordinator : public Coordinator {
 public:
  // A request on its way. The reply's fields may be read once it is answered.
  struct Ticket {
    int server = 0;
    bool notifies = true;
    std::optional<Error> refusal = {};
    std::vector<Norms> norms = {};
    std::vector<KeyProgress> progress = {};
    wire::Payload payload = {};
    std::atomic<bool> answered = false;
  };

  struct Arrival {
    int server;
    v1::ServerMessage message;
    wire::Payload payload;
  };

  // What the last gather has said of an elastic attempt. See v1::Gathered.
  struct View {
    std::vector<int> members;
    std::vector<int> joiners = {};
    bool wants_admission = false;
  };

  // Collective.
  GrpcCoordinator(const StoreOptions& options, std::vector<Endpoint> endpoints);
  ~GrpcCoordinator() override;

  Servers& servers() { return servers_; }
  Mail& mail() { return mail_; }

  bool elastic() const { return elastic_; }
  View view() const;
  void AdmitInNextGather() { admits_ = true; }

  // While it is set, this worker's gathers involve nobody else. See Elastic.
  std::atomic<bool>& sits_out() { return sits_out_; }

  // An address by which that server can reach these bytes without the network. Zero if it cannot.
  virtual std::uint64_t Lend(int /*server*/, wire::Bytes /*bytes*/) const { return 0; }

  // Makes Leave keep the links open for mail, until this is destroyed.
  void StayAfterLeaving() { stays_ = true; }
  void NoteDeparture(int rank);

  std::shared_ptr<const Ticket> Ask(int server, v1::Request request,
                                    std::vector<wire::Piece> payload = {});
  Session::Goal AnswerTo(const Ticket& ticket, std::string_view call);
  std::optional<Arrival> TakeResults();

  // The ranks of other hosts that a server says the round waits for. Nothing if it has not said.
  std::optional<std::string> Stragglers(int server, KeyId key, std::uint64_t round) const;
  std::optional<std::string> RowStragglers(int server, KeyId key) const;  // Of any host.

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int leader() const override { return sits_out_ ? rank_ : leader_.load(); }
  ShmCoordinator& host() override { return *group_; }
  void Fail(const Error& cause) override;
  void Halt() noexcept override;
  void Publish(std::uint64_t number, std::string_view call, std::string_view message) override;
  bool AllPublished(std::uint64_t number) const override { return gathered_ >= number; }
  Stall ExplainUnpublished(std::uint64_t number) const override;
  std::string_view Read(int rank, std::uint64_t number) const override;
  std::size_t best_message_bytes() const override;
  void ReportBlocked(std::uint32_t seen, std::string_view waits_for) override;
  void Leave() override;
  std::vector<int> Departed() const override;

 private:
  // One server's latest Stalls, in words.
  struct Stalls {
    std::map<std::pair<KeyId, std::uint64_t>, std::string> by_round;
    std::map<KeyId, std::string> by_rows;
    std::map<std::uint64_t, std::string> by_gather;
  };

  // The pings that must be answered before this worker may say that it is blocked.
  struct Probe {
    std::uint32_t seen;
    std::uint64_t sweep;
    std::vector<std::shared_ptr<const Ticket>> pings;
    bool reported = false;
  };

  std::unique_ptr<ShmCoordinator> JoinHost(const StoreOptions& options);
  v1::WorkerMessage Book(const std::shared_ptr<Ticket>& ticket, v1::Request request);

  // Those that return true may end a wait.
  void OnMessage(int server, v1::ServerMessage message, wire::Payload payload);
  bool OnReply(int server, const v1::Reply& reply, wire::Payload payload);
  bool OnGathered(const v1::Gathered& piece, wire::Payload& payload);
  void FollowMembers(const v1::Gathered& last);
  void OnStalls(int server, const v1::Stalls& stalls);

  const int rank_;
  const int size_;
  const bool elastic_;
  Servers servers_;
  const std::vector<int> source_;
  const std::unique_ptr<ShmCoordinator> group_;
  Mail mail_;
  std::atomic<bool> stays_ = false;
  std::atomic<bool> sits_out_;
  std::atomic<bool> admits_ = false;
  std::atomic<int> leader_ = 0;

  mutable std::mutex mu_;  // Taken after the servers' lock, and before a link's.
  std::deque<Arrival> results_;
  std::uint64_t next_request_ = 0;
  std::unordered_map<std::uint64_t, std::shared_ptr<Ticket>> tickets_;
  std::vector<Stalls> stalls_;  // By server.
  std::vector<int> departed_;
  std::uint64_t sweep_ = 0;
  std::optional<Probe> probe_;

  std::uint64_t published_ = 0;
  std::string gathering_;
  std::string messages_;                   // Of the last gather, joined.
  std::vector<std::string_view> by_rank_;  // In that.
  View view_;
  std::atomic<std::uint64_t> gathered_ = 0;
};

}  // namespace gradkv
