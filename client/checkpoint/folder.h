// A checkpoint's folder. A save fills a new subfolder and then renames the manifest, which names
// that subfolder, so a reader finds the old checkpoint or the new one and never a mix.
//
// The manifest is the first file that a subfolder gets. So one that has tensors and no manifest has
// been committed, which tells a checkpoint that has lost its manifest from a first save that died.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "client/checkpoint/file.h"
#include "client/checkpoint/manifest.h"
#include "client/checkpoint/tensor_file.h"

namespace gradkv {

// A save under way. Unless it is committed, it takes its files with it.
class NewCheckpoint {
 public:
  explicit NewCheckpoint(const std::filesystem::path& folder);
  NewCheckpoint(const NewCheckpoint&) = delete;
  NewCheckpoint& operator=(const NewCheckpoint&) = delete;
  ~NewCheckpoint();

  TensorWriter Create(int array) const;
  void Commit(Manifest manifest);

 private:
  const File folder_;
  const FolderLock lock_;
  const std::string name_;
  const File tensors_;
  File manifest_;
  bool committed_ = false;
};

// It keeps its files open, so a save that replaces them does not disturb it.
class SavedCheckpoint {
 public:
  explicit SavedCheckpoint(const std::filesystem::path& folder);

  const std::string& text() const { return text_; }
  const Manifest& manifest() const { return manifest_; }

  // Checks every byte, and calls `progress` after each block.
  void Verify(const std::function<void()>& progress);

  void Read(int array, std::uint64_t offset, std::span<std::byte> into);

 private:
  std::optional<std::string> OpenFiles(const File& folder);  // Returns one that is missing.

  std::string text_;
  Manifest manifest_;
  std::array<std::optional<TensorReader>, kNumArrays> readers_;
};

}  // namespace gradkv
