#include "client/backends/distributed/elastic_backend.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>

#include "client/runtime/grpc/settings.h"
#include "common/core/hash.h"
#include "common/core/log.h"
#include "common/core/tensor.h"
#include "common/engine/waits.h"
#include "common/optim/optimizer.h"
#include "common/trace/trace.h"

namespace gradkv {
namespace {

class Finished final : public Pending {
 public:
  void Wait() override {}
  bool Done() override { return true; }
};

// Pushes that are staged, and what will commit them.
struct Staged {
  std::vector<std::shared_ptr<Pending>> pushes = {};
  std::vector<Request> dense = {};
  std::vector<RowRequest> rows = {};
  std::set<std::string> terms = {};  // Ranks may stage in any order.
  std::vector<KeyId> adding_rows = {};

  bool empty() const { return terms.empty(); }
};

// What a joiner takes over from the members.
struct Position {
  std::uint64_t commits = 0;
  std::uint64_t steps = 0;
  std::string first_call = "-";  // Of a step: the first that has come twice.
  std::string keys = "-";        // A digest of all that were made.
};

class ElasticBackend final : public Backend, public Elastic {
 public:
  ElasticBackend(std::shared_ptr<Backend> inner, GrpcCoordinator& coordinator)
      : inner_(std::move(inner)),
        coordinator_(coordinator),
        joining_(coordinator.sits_out().load()),
        noted_(members()) {}

  std::vector<std::string> AllGather(std::string_view call, std::string_view message) override {
    const std::scoped_lock lock(mu_);
    Staged none;
    return Gather(call, message, none);
  }

  void Init(std::span<const NewKey> keys) override {
    const std::scoped_lock lock(mu_);
    inner_->Init(keys);
    for (const NewKey& key : keys) {
      keys_ = HashName(keys_ + key.name + Describe(key.value.dtype, key.value.shape));
      ids_.emplace(key.name, ids_.size());
    }
  }

  void SetRule(std::span<const KeyId> keys, const Optimizer& rule, RuleChange change) override {
    const std::scoped_lock lock(mu_);
    inner_->SetRule(keys, rule, change);
  }

  void Broadcast(std::span<const Entry> entries) override {
    const std::scoped_lock lock(mu_);
    inner_->Broadcast(entries);
  }

  std::shared_ptr<Pending> Submit(Request request) override {
    const std::scoped_lock lock(mu_);
    const Stage stage = request.options.stage;
    std::string call;
    for (const Transfer& transfer : request.transfers) call += fmt::format("{} ", transfer.key);
    if (request.kind == Request::Kind::kPull) JoinUnlessLeftToCaller();
    if (request.kind == Request::Kind::kPull || !TakesPart(call)) return Read(std::move(request));
    request.kind = Request::Kind::kPushPullAsync;
    if (stage == Stage::kApplyHeld) return ApplyHeld({.dense = {std::move(request)}});

    // A reduce waits for CommitReduces, so that all of a pass has one set of contributors.
    const auto has_outs = [](const Transfer& transfer) { return !transfer.outs.empty(); };
    const bool defers = Defers(stage) && std::ranges::none_of(request.transfers, has_outs);
    Staged own;
    Staged& staged = defers ? deferred_ : own;
    Request commit = request;
    for (Transfer& transfer : commit.transfers) transfer.gradients.clear();
    for (Transfer& transfer : request.transfers) transfer.outs.clear();
    request.options.training_step &= stage == Stage::kReduce;
    staged.pushes.push_back(inner_->Submit(std::move(request)));
    for (const Transfer& transfer : commit.transfers) {
      staged.terms.insert(fmt::format("{} {} {}", transfer.key, static_cast<int>(stage),
                                      stage == Stage::kReduce ? "" : Describe(transfer.optimizer)));
    }
    staged.dense.push_back(std::move(commit));
    if (defers) return staged.pushes.back();
    Gather("push", {}, own);
    return std::make_shared<Finished>();
  }

  std::shared_ptr<Pending> PushRows(const RowRequest& request) override {
    const std::scoped_lock lock(mu_);
    if (request.overwrites ? sits_out() : !TakesPart(request.label))
      return std::make_shared<Finished>();
    RowRequest commit = request;
    commit.ids = commit.rows = {};
    if (request.stage == Stage::kApplyHeld) return ApplyHeld({.rows = {std::move(commit)}});
    Staged own;
    Staged& staged = Defers(request.stage) ? deferred_ : own;
    staged.pushes.push_back(inner_->PushRows(request));
    staged.terms.insert(request.label +
                        (request.stage == Stage::kReduce ? "" : Describe(request.optimizer)));
    staged.rows.push_back(std::move(commit));
    if (!own.empty()) Gather(request.label, {}, own);
    return std::make_shared<Finished>();
  }

  void PullRows(std::span<const RowRequest> requests) override {
    if (joining_) JoinUnlessLeftToCaller();
    inner_->PullRows(requests);
  }

  std::vector<Norms> AverageNorms(std::span<const KeyId> keys) override {
    return inner_->AverageNorms(keys);
  }
  std::vector<KeyProgress> Progress(std::span<const KeyId> keys) override {
    return inner_->Progress(keys);
  }
  void Drain() override { inner_->Drain(); }
  [[noreturn]] void Fail(const Error& cause) override {
    inner_->Fail(cause);
    throw cause;  // The compiler cannot know that a virtual call never returns.
  }
  void Close(bool haste) override { inner_->Close(haste); }
  BackendMemory& memory() override { return inner_->memory(); }
  void Amend(NewKey& key) override { inner_->Amend(key); }
  Elastic* elastic() override { return this; }

  std::vector<int> members() const override { return coordinator_.view().members; }
  int leader() const override { return coordinator_.leader(); }
  bool sits_out() const override { return coordinator_.sits_out(); }
  bool wants_admission() const override { return coordinator_.view().wants_admission; }
  std::uint64_t joined_at() const override { return joined_at_; }
  void LeaveAdmissionToCaller() override { left_to_caller_ = true; }

  void CommitReduces(const std::vector<std::string>& adding_rows) override {
    const std::scoped_lock lock(mu_);
    if (deferred_.empty()) return;
    for (const std::string& name : adding_rows) deferred_.adding_rows.push_back(ids_.at(name));
    CommitFromMembers(std::exchange(deferred_, {}));
  }

  void DropReduces() override {
    const std::scoped_lock lock(mu_);
    deferred_ = {};
  }

  std::uint64_t StepNumber() override {
    const std::scoped_lock lock(mu_);
    JoinUnlessLeftToCaller();
    // It is first read before the loop, so what has been pushed until then was no step.
    if (!std::exchange(step_was_read_, true) && position_.first_call == "-") position_.steps = 0;
    return position_.steps;
  }

  void set_sits_out(bool sits_out) override {
    const std::scoped_lock lock(mu_);
    if (coordinator_.sits_out().exchange(sits_out) && !sits_out && keys_ != position_.keys) {
      Fail(
          Error(ErrorCode::kFailedPrecondition,
                "this worker has made other keys than the job that it joins, which goes on without "
                "it. Run the same script, and make any key that the job made late with init."));
    }
  }

  std::vector<int> Admit() override {
    const std::scoped_lock lock(mu_);
    if (joining_) Join();
    if (sits_out() && left_to_caller_) {
      coordinator_.sits_out() = false;  // It may have keys to make yet.
    } else if (sits_out()) {
      set_sits_out(false);
    } else if (wants_admission()) {
      const auto& [commits, steps, first_call, keys] = position_;
      GatherToAdmit(fmt::format("{} {} {} {}", commits, steps, first_call, keys_));
    } else {
      return {};
    }
    return coordinator_.view().joiners;
  }

 private:
  std::string GatherToAdmit(std::string_view message) {
    coordinator_.AdmitInNextGather();
    std::string leaders = inner_->AllGather("the start of a step", message)[leader()];
    NoteChanges();
    return leaders;
  }

  void Join() {
    Log().info("rank {} waits to join at the next step", coordinator_.rank());
    coordinator_.sits_out() = joining_ = false;
    auto& [commits, steps, first_call, keys] = position_;
    std::istringstream(GatherToAdmit({})) >> commits >> steps >> first_call >> keys;
    joined_at_ = commits + 1;
    coordinator_.sits_out() = true;
  }

  void JoinUnlessLeftToCaller() {
    const std::scoped_lock lock(mu_);
    if (joining_ && !left_to_caller_) Join();
  }

  // Before each push. The one that begins a step admits workers, and is a joiner's first.
  bool TakesPart(const std::string& call) {
    if (left_to_caller_) return !sits_out();
    const std::string digest = HashName(call);
    if (joining_ && seen_.insert(digest).second) return false;  // It may be part of the start.
    JoinUnlessLeftToCaller();
    if (position_.first_call == "-") {
      position_.steps = 1;
      if (!seen_.insert(digest).second) position_.first_call = digest;
    }
    if (digest != position_.first_call) return !sits_out();
    Admit();
    ++position_.steps;
    return true;
  }

  std::shared_ptr<Pending> Read(Request request) {
    request.kind = Request::Kind::kPull;
    request.options = {};
    for (Transfer& transfer : request.transfers) transfer.gradients.clear();
    std::erase_if(request.transfers, [](const Transfer& each) { return each.outs.empty(); });
    if (!request.transfers.empty()) inner_->Submit(std::move(request))->Wait();
    return std::make_shared<Finished>();
  }

  bool Defers(Stage stage) const { return left_to_caller_ && stage == Stage::kReduce; }

  // The caller has made a gather since every member last read these keys, as any step does.
  std::shared_ptr<Pending> ApplyHeld(Staged keys) {
    Commit(std::move(keys), {}, 1);
    return std::make_shared<Finished>();
  }

  // Afterwards every server has all that each member has staged. It commits `own`.
  std::vector<std::string> Gather(std::string_view call, std::string_view message, Staged& own) {
    std::string terms;
    for (const Staged* const staged : {&deferred_, &own}) {
      for (const auto& push : staged->pushes) push->Wait();
      for (const std::string& term : staged->terms) terms += term + '\n';
    }
    std::vector<std::string> heard = GatherOnTerms(call, message, HashName(terms));
    if (own.empty()) return heard;
    if (own.dense.empty() || own.dense.front().options.stage != Stage::kApplyAgreed) {
      CommitFromMembers(std::move(own));
    } else {
      Commit(std::move(own), {members().front()}, 1);
    }
    return heard;
  }

  void CommitFromMembers(Staged staged) {
    const std::vector<int> ranks = members();
    Commit(std::move(staged), ranks, 1.0 * coordinator_.size() / static_cast<double>(ranks.size()));
  }

  // A worker whose terms are not the eldest's fails alone if it has joined since.
  std::vector<std::string> GatherOnTerms(std::string_view call, std::string_view message,
                                         const std::string& digest) {
    const std::string head = fmt::format("{:016x}{}", joined_at(), digest);
    const auto joined = [](std::string_view each) { return each.substr(0, 16); };
    const auto terms = [&](std::string_view each) { return each.substr(16, digest.size()); };
    while (true) {
      std::vector<std::string> heard = inner_->AllGather(call, std::string(head).append(message));
      NoteChanges();
      const std::string eldest = std::ranges::min(heard, {}, joined);
      const auto differs = [&](std::string_view each) { return terms(each) != terms(eldest); };
      const auto ties = [&](std::string_view each) {
        return differs(each) && joined(each) == joined(eldest);
      };
      if (differs(head) || std::ranges::any_of(heard, ties)) {
        Fail(MakeError(ErrorCode::kFailedPrecondition,
                       "ranks disagree in {}: rank {} and another have pushed other keys, or with "
                       "other hyperparameters. Under min_workers every push is a collective call, "
                       "and a worker that joins must set the rule that the job has by then.",
                       call, coordinator_.rank()));
      }
      if (std::ranges::any_of(heard, differs)) continue;
      for (std::string& each : heard) each.erase(0, head.size());
      return heard;
    }
  }

  void Commit(Staged staged, const std::vector<int>& contributors, double scale) try {
    v1::WorkerMessage message;
    v1::Commit& commit = *message.mutable_commit();
    commit.set_number(++position_.commits);
    commit.mutable_contributors()->Assign(contributors.begin(), contributors.end());
    commit.set_scale(scale);
    commit.mutable_adding_rows()->Assign(staged.adding_rows.begin(), staged.adding_rows.end());
    commit.set_holds_rows(!staged.rows.empty() && staged.rows.front().stage == Stage::kReduce);
    SendToServers(message);
    std::vector<std::shared_ptr<Pending>> open;
    for (Request& request : staged.dense) open.push_back(inner_->Submit(std::move(request)));
    for (const RowRequest& request : staged.rows) open.push_back(inner_->PushRows(request));
    for (const auto& pending : open) pending->Wait();
    commit.Clear();
    SendToServers(message);
  } catch (const Error& error) {
    Fail(error);  // The others go on, and this worker would be a round behind.
  }

  void SendToServers(const v1::WorkerMessage& message) {
    Servers& servers = coordinator_.servers();
    for (int server = 0; server < servers.size(); ++server) servers.link(server).Send(message, {});
  }

  void NoteChanges() {
    const std::vector<int> before = std::exchange(noted_, members());
    const std::vector<int> joiners = coordinator_.view().joiners;
    const auto note = [this](int rank, const char* what) {
      const std::string name = fmt::format("rank {}", rank);
      const trace::Span span(trace::Kind::kCall, {.key = name}, what);
      if (coordinator_.rank() != leader()) return;
      Log().info("{} has {}, and the members are {}", name, what, NameRanks(noted_));
    };
    for (const int rank : before) {
      if (std::ranges::count(noted_, rank) == std::ranges::count(joiners, rank)) note(rank, "left");
    }
    for (const int rank : joiners) note(rank, "joined");
  }

  const std::shared_ptr<Backend> inner_;
  GrpcCoordinator& coordinator_;
  std::atomic<bool> joining_;  // It has come late, and has not been admitted.
  std::atomic<bool> left_to_caller_ = false;

  mutable std::recursive_mutex mu_;  // The servers know of one commit at a time for each stream.
  Staged deferred_;
  std::map<std::string, KeyId> ids_;
  Position position_;
  std::string keys_ = "-";
  std::set<std::string> seen_;
  bool step_was_read_ = false;
  std::atomic<std::uint64_t> joined_at_ = 0;
  std::vector<int> noted_;
};

}  // namespace

void CheckElasticOptions(const StoreOptions& options) {
  const auto refuse = [](std::string_view why) {
    throw MakeError(ErrorCode::kInvalidArgument, "min_workers cannot be used here: {}", why);
  };
  if (options.min_workers < 1 || options.min_workers > options.world_size) {
    refuse(fmt::format("it is {}. Use 1 to the number of workers, which is {}.",
                       options.min_workers.value_or(0), options.world_size.value_or(1)));
  }
  if (options.mode != "sync") refuse("it is for sync mode. Leave out mode and staleness.");
  if (options.host_sum == true) {
    refuse("under host_sum a lost worker takes its host's sum with it. Leave that out.");
  }
  if (NamedServers(options).empty() || WantsColocation(options)) throw WorkersHoldShards();
}

std::shared_ptr<Backend> MakeElasticBackend(std::shared_ptr<Backend> inner,
                                            GrpcCoordinator& coordinator) {
  return std::make_shared<ElasticBackend>(std::move(inner), coordinator);
}

}  // namespace gradkv
