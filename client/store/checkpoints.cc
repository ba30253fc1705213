#include "client/store/checkpoints.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "client/store/checks.h"
#include "client/store/windows.h"
#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/limits.h"
#include "common/core/log.h"
#include "common/core/rank_result.h"
#include "common/engine/waits.h"

namespace gradkv {
namespace {

using Clock = std::chrono::steady_clock;

// What a save and a load have on the way at a time. A load's copies count against memory limits.
constexpr std::size_t kReadWindowBytes = std::size_t{4} << 20;
constexpr std::size_t kWriteWindowBytes = std::size_t{1} << 20;
constexpr std::size_t kOpenWrites = 256;

// Each wait in a long call is short, so none of them would look.
void CheckInterrupt(const Joined& store, std::string_view call) {
  if (!store.interrupted || !store.interrupted()) return;
  store.backend->Fail(
      MakeError(ErrorCode::kCancelled, "rank {} was interrupted in {}.", store.rank, call));
}

// The leader does `work`, and every rank gets its result or its error. Whenever it reports progress
// the others' wait starts afresh, so their timeout counts only time without any.
std::string Lead(const Joined& store, std::string_view call,
                 const std::function<std::string(const std::function<void()>& progress)>& work) {
  const int leader = store.leader();
  const auto share = [&](std::string_view message) {
    CheckInterrupt(store, call);
    std::string leaders = std::move(store.backend->AllGather(call, message).front());
    if (store.leader() != leader) throw LeaderLost(leader, call);
    return leaders;
  };
  std::string message;
  if (store.rank == leader) {
    Clock::time_point last = Clock::now();
    const auto progress = [&] {
      if (Clock::now() - last < kWaitTick / 2) return;
      share({});
      last = Clock::now();
    };
    try {
      message = TryForAll([&] { return work(progress); });
    } catch (const std::bad_alloc&) {
      message = EncodeResult(
          {ErrorCode::kResourceExhausted, "rank 0 ran out of host memory. Free some."});
    }
    store.backend->AllGather(call, message);
  }
  while (message.empty()) message = share({});
  if (message.front() == static_cast<char>(ErrorCode::kDataLoss)) {
    message += " Nothing has changed. Restore that file, or use an older checkpoint.";
  }
  return DecodeResult(message, call);
}

RowRequest WholeArray(std::string_view call, KeyId id, const SavedKey& key, int array) {
  return {.key = id,
          .label = fmt::format("{} of {}", call, Quote(key.name)),
          .array = static_cast<Array>(array),
          .width = key.Layout(array).size(),
          .num_rows = 1,
          .ids = {},
          .rows = {},
          .optimizer = Sum{},
          .dealt = DealtArray(key.dealt_rows, key.shape, static_cast<Array>(array), key.optimizer)};
}

// Null unless the scope has a tensor for that array.
std::byte* FindValue(std::string_view call, const CheckpointScope& scope, const SavedKey& key,
                     int array) {
  const auto found = scope.values.find(key.name);
  if (array != 0 || found == scope.values.end()) return nullptr;
  CheckTensors({call, key.name, Argument::Role::kValue}, found->second, key.dtype, key.shape,
               "the key holds");
  if (found->second.device == Device()) return static_cast<std::byte*>(found->second.data);
  throw MakeError(ErrorCode::kInvalidArgument, "{} of {}: the value is on a GPU. Pass a host copy.",
                  call, Quote(key.name));
}

void SaveArray(Backend& backend, std::span<const KeyId> ids, const Manifest& manifest, int array,
               const CheckpointScope& scope, TensorWriter& writer,
               const std::function<void()>& progress) {
  std::vector<std::byte> buffer;
  for (const std::size_t index : manifest.KeysIn(array)) {
    const SavedKey& key = manifest.keys[index];
    const DType dtype = key.Layout(array).dtype;
    RowRequest whole = WholeArray("save", ids[index], key, array);
    whole.optimizer = key.optimizer.value_or(Sum{});
    std::byte* const given = FindValue("save", scope, key, array);
    ForEachWindow(whole, kReadWindowBytes / DTypeSize(dtype), [&](RowRequest& window) {
      buffer.resize(window.width * DTypeSize(dtype));
      PointAt(window, {.data = buffer.data(), .dtype = dtype, .shape = {}});
      if (given == nullptr) backend.PullRows({&window, 1});
      writer.Append(
          {given ? given + (window.first * DTypeSize(dtype)) : buffer.data(), buffer.size()});
      progress();
    });
  }
}

void CheckMetadata(std::string_view metadata) {
  if (metadata.size() <= kMaxMetadataBytes) return;
  throw MakeError(ErrorCode::kResourceExhausted,
                  "the metadata has {} bytes, and the limit is {}. Keep large data in a key.",
                  metadata.size(), FormatBytes(kMaxMetadataBytes));
}

void CheckAdapter(const std::filesystem::path& folder, const Manifest& saved,
                  const CheckpointScope& scope) {
  if (saved.adapter == scope.adapter) return;
  throw MakeError(ErrorCode::kFailedPrecondition, "the checkpoint in {} {}.",
                  Quote(folder.native()),
                  scope.adapter.empty()
                      ? "was saved under gradkv.torch.DistributedOptimizer. Wrap the optimizer "
                        "first, and then call optimizer.store.load"
                      : "was replaced while it was read. Load it again");
}

}  // namespace

std::vector<std::string> CheckpointTerms(const std::filesystem::path& folder,
                                         const CheckpointScope& scope) {
  std::vector<std::string> terms = {"the folder " + Quote(folder.native())};
  for (const Key& key : scope.only.value_or(std::vector<Key>())) {
    terms.push_back("the key " + Quote(key.name()));
  }
  return terms;
}

// A push that waits for room may need one that another rank's gate is holding back.
void AwaitOtherThreads(const Joined& store, std::string_view call, Gate& gate, Gate::Kind kind) {
  constexpr int kMostTicks = 30;
  for (int ticks = 1;; ++ticks) {
    const std::vector<std::string> states =
        store.backend->AllGather(call, gate.Empties(kind) ? "" : "busy");
    const auto busy = std::ranges::find(states, "busy");
    if (busy == states.end()) return;
    CheckInterrupt(store, call);
    if (ticks < kMostTicks || kind == Gate::Kind::kRead || store.world_size == 1) continue;
    throw MakeError(ErrorCode::kFailedPrecondition,
                    "{}: another thread of rank {} is still inside a push. Let every thread reach "
                    "the same step first.",
                    call, busy - states.begin());
  }
}

std::vector<KeyProgress> GatherProgress(Backend& backend, std::string_view call,
                                        std::span<const KeyId> keys) {
  struct Report {
    std::uint64_t position;
    std::uint64_t steps;
    std::uint64_t written;
  };
  std::vector<KeyProgress> progress = backend.Progress(keys);
  std::vector<Report> reports;
  for (std::size_t i = 0; i < progress.size(); ++i) {
    const auto& [steps, written] = progress[i];
    if (steps > 0 || written.any()) reports.push_back({i, steps, written.to_ullong()});
  }
  const std::string_view mine(reinterpret_cast<const char*>(reports.data()),
                              reports.size() * sizeof(Report));
  for (const std::string& message : backend.AllGather(call, mine)) {
    for (std::size_t at = 0; at + sizeof(Report) <= message.size(); at += sizeof(Report)) {
      Report report{};
      std::memcpy(&report, &message[at], sizeof(Report));
      if (report.position < keys.size())
        progress[report.position].Add({report.steps, report.written});
    }
  }
  return progress;
}

void SaveCheckpoint(const Joined& store, const std::filesystem::path& folder,
                    std::span<const KeyId> ids, Manifest manifest, const CheckpointScope& scope,
                    const std::function<void()>& check) {
  const std::vector<KeyProgress> owners = GatherProgress(*store.backend, "save", ids);
  Lead(store, "save", [&](const std::function<void()>& progress) {
    check();
    CheckMetadata(manifest.metadata);
    NewCheckpoint checkpoint(folder);
    for (std::size_t i = 0; i < ids.size(); ++i) manifest.keys[i].steps = owners[i].steps;
    for (int array = 0; array < kNumArrays; ++array) {
      std::vector<SavedKey*> keys;
      for (std::size_t i = 0; i < ids.size(); ++i) {
        if (array == 0 || owners[i].written[array]) keys.push_back(&manifest.keys[i]);
      }
      if (array != 0 && keys.empty()) continue;
      const std::string header = LayOutTensors(std::move(keys), array);
      TensorWriter writer = checkpoint.Create(array);
      writer.Append(std::as_bytes(std::span(header)));
      SaveArray(*store.backend, ids, manifest, array, scope, writer, progress);
      manifest.files[array] = writer.Finish();
      progress();
    }
    checkpoint.Commit(std::move(manifest));
    return "";
  });
}

void WarnOfLacking(std::vector<Key> wanted, const Manifest& loaded) {
  std::unordered_set<std::string_view> names;
  for (const SavedKey& key : loaded.keys) names.insert(key.name);
  std::erase_if(wanted, [&](const Key& key) { return names.contains(key.name()); });
  if (wanted.empty()) return;
  Log().warn("load: the checkpoint lacks {} of the store's keys, such as {}. They are unchanged.",
             wanted.size(), Quote(wanted.front().name()));
}

CheckpointLoader::CheckpointLoader(const Joined& store, const std::filesystem::path& folder,
                                   const CheckpointScope& scope)
    : store_(store), scope_(scope), leader_(store.leader()) {
  const std::string size = Lead(store, "load", [&](const std::function<void()>& progress) {
    CheckAdapter(folder, saved_.emplace(folder).manifest(), scope);
    saved_->Verify(progress);
    return std::to_string(saved_->text().size());
  });
  std::string text = saved_ ? saved_->text() : std::string(std::stoull(size), '\0');
  const TensorView view = View(text);
  store.backend->Broadcast(std::array{Entry{"manifest", view, view}});
  store.RequireLeader(leader_, "load");
  manifest_ = saved_ ? saved_->manifest() : ParseManifest(text);
  if (!scope.only) return;
  std::unordered_set<std::string_view> wanted;
  for (const Key& key : *scope.only) wanted.insert(key.name());
  std::erase_if(manifest_.keys, [&](const SavedKey& key) { return !wanted.contains(key.name); });
  if (wanted.empty()) manifest_.default_optimizer.reset();
}

void CheckpointLoader::Apply(const KeyTable::LoadPlan& plan) {
  Backend& backend = *store_.backend;
  bool changed = false;
  try {
    if (!plan.made.empty()) {
      backend.Init(plan.made);
      changed = true;
    }
    for (const auto& [rule, keys] : plan.resets) {
      backend.SetRule(keys, rule, RuleChange::kReplace);
      changed = true;
    }
    changed = true;
    WriteArrays(plan);
  } catch (const Error& error) {
    if (!changed) throw;
    backend.Fail(
        MakeError(error.code(), "load stopped half way on rank {}: {}", store_.rank, error.what()));
  }
}

// Every rank takes part in each write, as in any round of rows, and rank 0 brings the data.
void CheckpointLoader::WriteArrays(const KeyTable::LoadPlan& plan) {
  Backend& backend = *store_.backend;
  std::vector<std::shared_ptr<Pending>> open;
  std::size_t open_bytes = 0;
  const auto finish = [&] {
    for (const auto& pending : std::exchange(open, {})) pending->Wait();
    open_bytes = 0;
    CheckInterrupt(store_, "load");
    backend.AllGather("load", {});  // In async mode a write waits for no other rank.
    store_.RequireLeader(leader_, "load");
  };
  std::vector<std::byte> buffer;
  for (int array = 0; array < kNumArrays; ++array) {
    for (const std::size_t index : manifest_.KeysIn(array)) {
      const SavedKey& key = manifest_.keys[index];
      if (array != 0 && !key.optimizer) continue;
      const DType dtype = key.Layout(array).dtype;
      const std::size_t element_bytes = DTypeSize(dtype);
      RowRequest whole = WholeArray("load", plan.ids[index], key, array);
      whole.overwrites = true;
      whole.restores = array == 0;
      if (array == 0 && key.optimizer) whole.steps = key.steps;
      std::byte* const wanted = saved_ ? FindValue("load", scope_, key, array) : nullptr;
      const bool kept = array != 0 || plan.keep_values[index];
      ForEachWindow(whole, kWriteWindowBytes / element_bytes, [&](RowRequest window) {
        const std::size_t bytes = window.width * element_bytes;
        const std::size_t offset = window.first * element_bytes;
        if (open.size() == kOpenWrites || open_bytes + bytes > 2 * kWriteWindowBytes) finish();
        if (!kept) window.width = 0;  // It still sets the step count.
        if (saved_) {
          buffer.resize(bytes);
          saved_->Read(array, key.offsets[array].value_or(0) + offset, buffer);
          if (wanted != nullptr) std::ranges::copy(buffer, wanted + offset);
          PointAt(window, {.data = buffer.data(), .dtype = dtype, .shape = {}});
        }
        open.push_back(backend.PushRows(window));
        open_bytes += bytes;
      });
    }
  }
  finish();
}

}  // namespace gradkv
