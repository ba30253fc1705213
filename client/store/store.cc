// The front: checks each call once, for all backends, and hands it on.
#include "gradkv/store.h"

#include <spdlog/fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <tuple>

#include "client/store/agreement.h"
#include "client/store/call_labels.h"
#include "client/store/checkpoints.h"
#include "client/store/checks.h"
#include "client/store/gate.h"
#include "client/store/key_table.h"
#include "client/store/registry.h"
#include "client/store/turn.h"
#include "client/store/windows.h"
#include "common/core/error.h"
#include "common/core/log.h"
#include "common/core/tensor.h"
#include "common/engine/initializer.h"
#include "common/memory/report.h"
#include "common/trace/trace.h"

namespace gradkv {
namespace {

using Kind = Request::Kind;

// A child has its parent's locks, in whatever state they were, and none of its threads.
void RefuseForkedChild(pid_t owner) {
  if (getpid() == owner) return;
  throw Error(ErrorCode::kFailedPrecondition,
              "the store belongs to the process that forked this one. Use it there, or create a "
              "store in the child.");
}

class OwnedPending final : public Pending {
 public:
  OwnedPending(std::shared_ptr<Pending> inner, trace::Track* track)
      : inner_(std::move(inner)), track_(track) {}

  void Wait() override {
    RefuseForkedChild(owner_);
    const trace::Call call(track_, "handle.wait");
    inner_->Wait();
  }

  bool Done() override {
    RefuseForkedChild(owner_);
    return inner_->Done();
  }

 private:
  const pid_t owner_ = getpid();
  const std::shared_ptr<Pending> inner_;
  trace::Track* const track_;
};

std::vector<Entry> One(Key key, Tensors value, Tensors out) {
  std::vector<Entry> entries;
  entries.push_back({std::move(key), std::move(value), std::move(out)});
  return entries;
}

std::string Term(const std::string& key, const TensorView& tensor) {
  return fmt::format("{} as {}", Quote(key), Describe(tensor.dtype, tensor.shape));
}

// Each window has its part of the caller's tensor, on the ranks that gave one.
void ForEachPart(const RowRequest& whole, const std::function<void(const RowRequest&)>& visit) {
  constexpr std::size_t kWindowElements = std::size_t{4} << 20;
  ForEachWindow(whole, kWindowElements, [&](RowRequest& window) {
    if (!whole.rows.empty()) {
      TensorView part = whole.rows.front();
      part.data = Advance(part.data, window.first * DTypeSize(part.dtype));
      PointAt(window, std::move(part));
    }
    visit(window);
  });
}

}  // namespace

class Store::Impl {
 public:
  explicit Impl(Joined joined) : joined_(std::move(joined)), gate_(joined_.interrupted) {}

  const Joined& joined() const { return joined_; }
  bool inherited() const { return getpid() != owner_; }

  void Init(const std::vector<Entry>& entries, const InitOptions& options) {
    const trace::Call call(track_, "init");
    const Turn turn = TakeTurn();
    const std::vector<NewKey> keys = Table()->PlanInit(entries, options);
    std::vector<std::string> terms;
    terms.reserve(keys.size());
    for (const NewKey& key : keys) terms.push_back(Term(key.name, key.value));
    if (options.holds_average) terms.emplace_back("room for an average");
    RequireAgreement(backend(), joined_.rank, "init", terms);
    backend().Init(keys);
    Table()->Commit(keys);
  }

  void Build(const Key& key, const Shape& shape, DType dtype, const Initializer& initializer) {
    const trace::Call call(track_, "init");
    const Turn turn = TakeTurn();
    const NewKey made = Table()->PlanBuild(key, shape, dtype, initializer);
    RequireAgreement(
        backend(), joined_.rank, "init",
        {fmt::format("{} from {}", Term(made.name, made.value), Describe(initializer))});
    backend().Build({&made, 1});
    Table()->Commit({&made, 1});
  }

  void SetOptimizer(const Optimizer& optimizer, const OptimizerOptions& options) {
    const trace::Call call(track_, "set_optimizer");
    {
      const Gate::Passage passage(gate());
      const LockedTable table = Table();
      const KeyTable::RulePlan plan = table->PlanRule(optimizer, options);
      if (!plan.grown.empty()) backend().ExtendState(plan.grown, optimizer);
      if (plan.terms.empty()) return table->Commit(plan);  // Not collective, so it needs no turn.
    }
    const Turn turn = TakeTurn();
    const KeyTable::RulePlan plan = Table()->PlanRule(optimizer, options);
    if (!plan.terms.empty()) {
      RequireAgreement(backend(), joined_.rank, "set_optimizer", plan.terms);
      backend().ChooseRule(plan.chosen, optimizer);
    }
    Table()->Commit(plan);
  }

  // Only an asynchronous call leaves something to wait for.
  std::shared_ptr<Pending> Submit(Kind kind, std::vector<Entry> entries, CallOptions options) {
    trace::Call call(track_, CallLabel(kind, options));
    std::shared_ptr<Pending> pending = Queue(kind, std::move(entries), options, call);
    if (kind == Kind::kPushPullAsync) return std::make_shared<OwnedPending>(pending, track_);
    if (kind != Kind::kPush) pending->Wait();
    return nullptr;
  }

  std::shared_ptr<Pending> Queue(Kind kind, std::vector<Entry> entries, CallOptions options,
                                 trace::Call& call) {
    if (options.stage != Stage::kWhole && joined_.mode == "async") {
      throw Error(ErrorCode::kFailedPrecondition,
                  R"(in async mode there is no sum to hold or agree on. Use mode="sync".)");
    }
    const Gate::Passage passage(gate());
    std::string least_key = call ? LeastKey(entries) : "";
    Request request = Table()->PlanRequest(kind, std::move(entries), options);
    if (call) call.Describe(std::move(least_key), request.transfers.size(), BytesOf(request));
    std::vector<KeyId> pushed;
    if (kind != Kind::kPull) {
      for (const Transfer& transfer : request.transfers) pushed.push_back(transfer.key);
    }
    std::shared_ptr<Pending> pending = backend().Submit(std::move(request));
    const std::scoped_lock lock(table_mu_);
    table_.CountPushes(pushed);
    return pending;
  }

  void PushRows(const Key& key, Tensors ids, Tensors rows) {
    trace::Call call(track_, "push_rows");
    const Gate::Passage passage(gate());
    const RowRequest request = Table()->PlanRows(true, key, std::move(ids), std::move(rows));
    if (call) call.Describe(key.name(), 1, BytesOf(request.rows));
    backend().PushRows(request);
    const std::scoped_lock lock(table_mu_);
    table_.CountPushes({&request.key, 1});
  }

  void PullRows(const Key& key, Tensors ids, Tensors out) {
    trace::Call call(track_, "pull_rows");
    const Gate::Passage passage(gate(), Gate::Kind::kRead);
    const RowRequest request = Table()->PlanRows(false, key, std::move(ids), std::move(out));
    if (call) call.Describe(key.name(), 1, BytesOf(request.rows));
    backend().PullRows(request);
  }

  std::vector<Norms> AverageNorms(const std::vector<Key>& keys) {
    const trace::Call call(track_, "norm");
    return backend().AverageNorms(Find("norm", keys));
  }

  std::vector<KeyProgress> Progress(const std::vector<Key>& keys) {
    const trace::Call call(track_, "progress");
    const Turn turn = TakeTurn();
    const std::vector<KeyId> ids = Find("progress", keys);
    Table()->RefuseRepeats("progress", ids);
    const Gate::Shut shut(gate_);
    Settle("progress", {fmt::format("keys {}", fmt::join(ids, " "))});
    return GatherProgress(backend(), "progress", ids);
  }

  void Save(const std::filesystem::path& folder, std::string_view metadata,
            const CheckpointScope& scope) {
    const trace::Call call(track_, "save");
    const Turn turn = TakeTurn();
    const std::vector<KeyId> ids = Find("save", scope.only ? *scope.only : Keys());
    Table()->RefuseRepeats("save", ids);
    const Gate::Shut shut(gate_);
    Settle("save", CheckpointTerms(folder, scope));
    Manifest manifest = Table()->Outline(ids);
    manifest.metadata = metadata;
    manifest.adapter = scope.adapter;
    SaveCheckpoint(joined_, folder, ids, std::move(manifest), scope.refusal);
  }

  std::string Load(const std::filesystem::path& folder, const CheckpointScope& scope) {
    const trace::Call call(track_, "load");
    const Turn turn = TakeTurn();
    const Gate::Shut shut(gate_);
    Settle("load", CheckpointTerms(folder, scope));
    CheckpointLoader loader(joined_, folder, scope);
    Table()->KeepRescaling(loader.manifest());
    const KeyTable::LoadPlan plan = Table()->PlanLoad(loader.manifest());
    loader.Apply(plan);
    Table()->Commit(plan, loader.manifest());
    if (joined_.rank == 0) WarnOfLacking(scope.only ? *scope.only : Keys(), loader.manifest());
    return loader.manifest().metadata;
  }

  std::vector<Key> Keys() { return Table()->Keys(); }

  void Read(const Key& key, Array array, const TensorView& out) {
    const trace::Call call(track_, "read");
    const Gate::Passage passage(gate(), Gate::Kind::kRead);
    const RowRequest whole = Table()->PlanArray(false, key, array, out);
    ForEachPart(whole, [this](const RowRequest& window) { backend().PullRows(window); });
  }

  void Write(const Key& key, Array array, const Tensors& value,
             std::optional<std::uint64_t> steps) {
    const trace::Call call(track_, "write");
    const Turn turn = TakeTurn();
    const bool leads = joined_.rank == 0;
    if (leads) CheckAlike({"write", key.name(), Argument::Role::kValue}, value);
    RowRequest whole = Table()->PlanArray(true, key, array, leads ? value : Tensors());
    whole.steps = steps;
    const std::string term =
        fmt::format("array {} of {} at step {}", static_cast<int>(array), Quote(key.name()),
                    steps ? std::to_string(*steps) : "unchanged");
    RequireAgreement(backend(), joined_.rank, "write", {term});
    ForEachPart(whole, [this](const RowRequest& window) { backend().PushRows(window)->Wait(); });
    if (joined_.mode == "async") backend().AllGather("write", {});  // Its rounds wait for nobody.
  }

  std::vector<std::string> AllGather(std::string_view label, std::string_view message) {
    const trace::Call call(track_, "all_gather");
    const Turn turn = TakeTurn();
    return RequireAgreement(backend(), joined_.rank, label, {}, message);
  }

  TensorView Layout(std::string_view call, const Key& key) { return Table()->Layout(call, key); }

  void Broadcast(const std::vector<Entry>& entries) {
    const trace::Call call(track_, "broadcast");
    const Turn turn = TakeTurn();
    std::vector<std::string> terms;
    for (const Entry& entry : entries) {
      const std::string& name = entry.key.name();
      CheckNameLength("key", name);
      CheckAlike({"broadcast", name, Argument::Role::kValue}, entry.value);
      const TensorView& value = entry.value.front();
      CheckTensors({"broadcast", name, Argument::Role::kOut}, entry.out, value.dtype, value.shape,
                   "the value is");
      terms.push_back(Term(name, value));
    }
    CheckOverlap("broadcast", entries);
    RequireAgreement(backend(), joined_.rank, "broadcast", terms);
    backend().Broadcast(entries);
  }

  void Barrier() {
    const trace::Call call(track_, "barrier");
    const Turn turn = TakeTurn();
    RequireAgreement(backend(), joined_.rank, "barrier", {});
  }

  // For calls that only look, which a closed store still answers.
  Backend& open_or_closed() const {
    RefuseForkedChild(owner_);
    return *joined_.backend;
  }

  // It takes no turn, so that it can end another thread's wait, or run in a signal handler.
  void Close(bool haste) {
    if (inherited()) return;
    // A second closer must not exit before the first is done.
    const auto lock = AwaitOtherThread(close_mu_, joined_.interrupted);
    if (closed_.exchange(true)) return;
    const trace::FlushAtEnd flush;
    const trace::Call call(track_, "close");
    haste ? joined_.backend->CloseInHaste() : joined_.backend->Close();
  }

  Backend& backend() const {
    CheckUsable();
    return *joined_.backend;
  }

 private:
  std::vector<KeyId> Find(std::string_view call, const std::vector<Key>& keys) {
    std::vector<KeyId> ids;
    ids.reserve(keys.size());
    for (const Key& key : keys) ids.push_back(Table()->Find(call, key));
    return ids;
  }

  Gate& gate() {
    CheckUsable();
    return gate_;
  }

  // With the gate shut: returns once no worker has a call open. The counts are compared first,
  // since a round that some rank has not pushed would never end.
  void Settle(std::string_view call, const std::vector<std::string>& terms) {
    RequireAgreement(backend(), joined_.rank, call, terms);
    AwaitOtherThreads(joined_, call, gate_, Gate::Kind::kSubmit);
    if (joined_.mode != "async") {
      const std::vector<std::string> counts = Table()->PushCounts();
      RequireAgreement(backend(), joined_.rank, call, counts);
    }
    backend().Drain();
    AwaitOtherThreads(joined_, call, gate_, Gate::Kind::kRead);
  }

  Turn TakeTurn() {
    CheckUsable();
    return {turns_, joined_.interrupted};
  }

  // The table, locked until the end of the expression.
  struct LockedTable {
    std::unique_lock<std::mutex> lock;
    KeyTable* table;

    KeyTable* operator->() const { return table; }
  };

  LockedTable Table() {
    CheckUsable();
    return {std::unique_lock(table_mu_), &table_};
  }

  void CheckUsable() const {
    RefuseForkedChild(owner_);
    if (closed_) throw StoreClosed();
  }

  const pid_t owner_ = getpid();
  trace::Track* const track_ = trace::Current();
  const Joined joined_;
  Gate gate_;
  std::atomic<bool> closed_ = false;
  std::recursive_timed_mutex close_mu_;
  Turn::Line turns_;
  std::mutex table_mu_;
  KeyTable table_;
};

void Handle::Wait() const { pending_->Wait(); }

bool Handle::Done() const { return pending_->Done(); }

Store Store::Create(std::string_view type, const StoreOptions& options) {
  const trace::Scope scope;  // JoinBackend finds out whose it is.
  return Store(std::make_unique<Impl>(JoinBackend(type, options)));
}

Store::Store(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Store::Store(Store&& other) noexcept = default;

Store& Store::operator=(Store&& other) noexcept {
  Store old(std::move(other));
  impl_.swap(old.impl_);
  return *this;
}

Store::~Store() {
  try {
    if (impl_) impl_->Close(/*haste=*/std::uncaught_exceptions() > 0);
  } catch (const std::exception& error) {
    Log().error("a push was lost as the store closed: {}", error.what());
  }
  // Its threads are not in this process, and its memory is still the parent's.
  if (impl_ && impl_->inherited()) std::ignore = impl_.release();
}

Store::Impl& Store::impl() const {
  if (!impl_) throw StoreClosed();
  return *impl_;
}

int Store::rank() const { return impl().joined().rank; }

int Store::num_workers() const { return impl().joined().world_size; }

std::string Store::type() const {
  const std::string delegate = impl().joined().backend->Delegate();
  return delegate.empty() ? impl().joined().type : delegate;
}

std::string Store::mode() const { return impl().joined().mode; }

// NOLINTBEGIN(*-unnecessary-value-param): every call takes its entries alike, free to keep them.
void Store::Init(std::vector<Entry> entries) { impl().Init(entries, {}); }

void Store::Init(std::vector<Entry> entries, const InitOptions& options) {
  impl().Init(entries, options);
}

void Store::Broadcast(std::vector<Entry> entries) { impl().Broadcast(entries); }
// NOLINTEND(*-unnecessary-value-param)

void Store::Init(Key key, Tensors value) { Init(One(std::move(key), std::move(value), {})); }

void Store::Init(const Key& key, const Shape& shape, DType dtype, const Initializer& initializer) {
  impl().Build(key, shape, dtype, initializer);
}

void Store::Broadcast(Key key, Tensors value, Tensors out) {
  Broadcast(One(std::move(key), std::move(value), std::move(out)));
}

void Store::SetOptimizer(const Optimizer& optimizer, const OptimizerOptions& options) {
  impl().SetOptimizer(optimizer, options);
}

void Store::Push(std::vector<Entry> entries, CallOptions options) {
  impl().Submit(Kind::kPush, std::move(entries), options);
}

void Store::Push(Key key, Tensors value, CallOptions options) {
  Push(One(std::move(key), std::move(value), {}), options);
}

void Store::Pull(std::vector<Entry> entries, CallOptions options) {
  impl().Submit(Kind::kPull, std::move(entries), options);
}

void Store::Pull(Key key, Tensors out, CallOptions options) {
  Pull(One(std::move(key), {}, std::move(out)), options);
}

Tensor Store::Pull(Key key) {
  const TensorView layout = impl().Layout("pull", key);
  Tensor tensor = NewHostTensor(layout.shape, layout.dtype);
  Pull(std::move(key), tensor);
  return tensor;
}

void Store::PushPull(std::vector<Entry> entries, CallOptions options) {
  impl().Submit(Kind::kPushPull, std::move(entries), options);
}

void Store::PushPull(Key key, Tensors value, Tensors out, CallOptions options) {
  PushPull(One(std::move(key), std::move(value), std::move(out)), options);
}

Handle Store::PushPullAsync(std::vector<Entry> entries, CallOptions options) {
  return Handle(impl().Submit(Kind::kPushPullAsync, std::move(entries), options));
}

void Store::PushRows(const Key& key, Tensors ids, Tensors rows) {
  impl().PushRows(key, std::move(ids), std::move(rows));
}

void Store::PullRows(const Key& key, Tensors ids, Tensors out) {
  impl().PullRows(key, std::move(ids), std::move(out));
}

Tensor Store::PullRows(const Key& key, const TensorView& ids) {
  const TensorView layout = impl().Layout("pull_rows", key);
  Tensor rows =
      NewHostTensor(ShapeOfRows("pull_rows", key.name(), layout.shape, ids), layout.dtype);
  PullRows(key, ids, rows);
  return rows;
}

std::vector<Norms> Store::AverageNorms(const std::vector<Key>& keys) {
  return impl().AverageNorms(keys);
}

void Store::Read(const Key& key, Array array, const TensorView& out) {
  impl().Read(key, array, out);
}

void Store::Write(const Key& key, Array array, const Tensors& value,
                  std::optional<std::uint64_t> steps) {
  impl().Write(key, array, value, steps);
}

std::vector<std::string> Store::AllGather(std::string_view label, std::string_view message) {
  return impl().AllGather(label, message);
}

std::vector<KeyProgress> Store::Progress(const std::vector<Key>& keys) {
  return impl().Progress(keys);
}

std::vector<std::string> Store::KeyNames() const {
  std::vector<std::string> names;
  for (const Key& key : impl().Keys()) names.push_back(key.name());
  return names;
}

void Store::Save(const std::filesystem::path& folder, std::string_view metadata) {
  Save(folder, metadata, {});
}

void Store::Save(const std::filesystem::path& folder, std::string_view metadata,
                 const CheckpointScope& scope) {
  impl().Save(folder, metadata, scope);
}

std::string Store::Load(const std::filesystem::path& folder) { return Load(folder, {}); }

std::string Store::Load(const std::filesystem::path& folder, const CheckpointScope& scope) {
  return impl().Load(folder, scope);
}

void Store::Barrier() { impl().Barrier(); }

Tensor Store::Empty(const Shape& shape, DType dtype, std::string_view place) {
  CheckShape(dtype, shape);
  return impl().backend().Empty(shape, dtype, place);
}

std::vector<MemoryUsage> Store::Memory() const { return impl().open_or_closed().Memory(); }

std::string Store::MemoryReport() const {
  std::vector<std::vector<MemoryUsage>> by_rank = impl().open_or_closed().MemoryByRank();
  if (by_rank.empty()) {
    by_rank.resize(static_cast<std::size_t>(num_workers()));
    by_rank[rank()] = Memory();
  }
  return FormatMemoryReport(by_rank);
}

std::size_t Store::Trim() { return impl().backend().Trim(); }

void Store::ResetPeak() { impl().backend().ResetPeak(); }

void Store::Close() {
  if (impl_) impl_->Close(/*haste=*/false);
}

void Store::CloseInHaste() {
  if (impl_) impl_->Close(/*haste=*/true);
}

}  // namespace gradkv
