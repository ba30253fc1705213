// Save and load, for every backend. Both move an array as rows do, a window at a time, so neither
// knows who owns what. All of it is collective, and needs every worker's calls to have ended.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/checkpoint/folder.h"
#include "client/store/gate.h"
#include "client/store/key_table.h"
#include "client/store/registry.h"

namespace gradkv {

// What ranks must agree on. Not collective.
std::vector<std::string> CheckpointTerms(const std::filesystem::path& folder,
                                         const CheckpointScope& scope);

// Returns once no rank has such a call in its gate, which is shut.
void AwaitOtherThreads(const Joined& store, std::string_view call, Gate& gate, Gate::Kind kind);

// What the owners of each key say between them.
std::vector<KeyProgress> GatherProgress(Backend& backend, std::string_view call,
                                        std::span<const KeyId> keys);

// `manifest` has those keys in that order, with no steps or offsets. Rank 0 first calls `check`,
// whose error is every rank's.
void SaveCheckpoint(const Joined& store, const std::filesystem::path& folder,
                    std::span<const KeyId> ids, Manifest manifest, const CheckpointScope& scope,
                    const std::function<void()>& check);

void WarnOfLacking(std::vector<Key> wanted, const Manifest& loaded);

class CheckpointLoader {
 public:
  // Checks every byte of the checkpoint, and changes nothing.
  CheckpointLoader(const Joined& store, const std::filesystem::path& folder,
                   const CheckpointScope& scope);

  Manifest& manifest() { return manifest_; }

  // If it throws after its first change, the store has failed.
  void Apply(const KeyTable::LoadPlan& plan);

 private:
  void WriteArrays(const KeyTable::LoadPlan& plan);

  const Joined& store_;
  const CheckpointScope& scope_;
  const int leader_;
  std::optional<SavedCheckpoint> saved_;  // On the leader.
  Manifest manifest_;
};

}  // namespace gradkv
