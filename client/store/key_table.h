#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "client/checkpoint/manifest.h"
#include "gradkv/backend.h"

namespace gradkv {

// A worker's keys, and which rule each follows. Changes come in two steps: a Plan method checks
// the call and changes nothing, and Commit, which cannot fail, follows once the backend has agreed.
// Its owner does the locking.
class KeyTable {
 public:
  struct RulePlan {
    Optimizer optimizer;
    bool by_name = false;
    std::vector<KeyId> covered;     // These take the hyperparameters.
    std::vector<KeyId> chosen;      // Those of them that start afresh.
    std::vector<KeyId> grown = {};  // Those that keep their state, and need more.

    // What the ranks must agree on. Empty if the call is not collective.
    std::vector<std::string> terms;
  };

  struct LoadPlan {
    std::vector<KeyId> ids;  // Of the checkpoint's keys.
    std::vector<bool> keep_values;
    std::vector<NewKey> made;
    std::vector<std::pair<Optimizer, std::vector<KeyId>>> resets;  // The keys that were there.
  };

  std::vector<NewKey> PlanInit(std::span<const Entry> entries, const InitOptions& options) const;
  NewKey PlanBuild(const Key& key, const Shape& shape, DType dtype,
                   const Initializer& initializer) const;
  void Commit(std::span<const NewKey> keys);

  RulePlan PlanRule(const Optimizer& optimizer, const OptimizerOptions& options) const;
  void Commit(const RulePlan& plan);

  // The keys and their rules, for a checkpoint.
  Manifest Outline(std::span<const KeyId> keys) const;

  // rescale_grad depends on the number of workers, so one that the program has set outlives a load.
  void KeepRescaling(Manifest& saved) const;
  void KeepStateDTypes(Manifest& saved) const;  // So does that, where the rule is the same.
  LoadPlan PlanLoad(Manifest& saved, bool grows_tables) const;  // It notes which keys are dealt.
  void Commit(const LoadPlan& plan, const Manifest& saved);

  // For ranks to compare: how often each key has been pushed.
  std::vector<std::string> PushCounts() const;

  Request PlanRequest(Request::Kind kind, std::vector<Entry> entries, CallOptions options) const;
  RowRequest PlanRows(bool pushes, const Key& key, Tensors ids, Tensors rows) const;

  // For a whole array of the key, as one row. `tensors` may be empty if it overwrites.
  RowRequest PlanArray(bool overwrites, const Key& key, Array array, const Tensors& tensors) const;
  void CountPushes(std::span<const KeyId> keys);

  // The key's dtype and shape, with no memory.
  TensorView Layout(std::string_view call, const Key& key) const;

  void RequireValue(std::string_view call, KeyId key) const;
  std::vector<Key> Keys() const;
  KeyId Find(std::string_view call, const Key& key) const;
  void RefuseRepeats(std::string_view call, std::vector<KeyId> keys) const;

 private:
  struct Info {
    std::string name;
    DType dtype;
    Shape shape;
    std::optional<Optimizer> optimizer;
    bool by_name = false;  // Its rule was not the one for all keys.
    std::uint64_t pushes = 0;
    bool table = false;
    bool holds_average = false;
    bool keeps_value = true;
    std::int64_t dealt_rows = 0;
  };

  std::string PushCount(KeyId key) const;
  bool AnyOptimizer() const;
  void CheckRoom(std::size_t new_keys) const;
  void CheckUnused(const std::string& name) const;
  NewKey PlanKey(const std::string& name, const TensorView& value) const;
  std::vector<KeyId> Cover(const Optimizer& optimizer, const OptimizerOptions& options) const;
  Optimizer RuleOfPush(std::string_view call, const Info& info) const;

  std::vector<Info> keys_;
  std::unordered_map<std::string, KeyId> ids_;
  std::optional<Optimizer> for_all_;
  bool any_optimizer_ = false;
};

}  // namespace gradkv
