#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/core/file_descriptor.h"

namespace gradkv {

// An open file or folder. Its calls do all of their job, or throw an error that has its path.
// Entries are reached through their folder, so a change of working directory cannot split a save.
class File {
 public:
  // Empty if there is no such entry.
  static std::optional<File> OpenFolder(const std::filesystem::path& path);
  std::optional<File> Open(const std::string& name) const;  // A regular file, to read.

  // With its parents, unless it exists.
  static File MakeFolder(const std::filesystem::path& path);
  File CreateFolder(const std::string& name) const;
  File Create(const std::string& name) const;

  std::string Name() const;  // Quoted, for messages.
  std::uint64_t Size() const;
  void Read(std::uint64_t offset, std::span<std::byte> into) const;

  // Keeps little unwritten, so that Sync is short however large the file.
  void Append(std::span<const std::byte> bytes);
  void Sync() const;

  std::vector<std::string> List() const;
  void MoveInto(const File& folder, const std::string& name) const;  // One of its entries.

  // Removes those files of a folder in this one, and then that folder if nothing else is in it.
  void RemoveFolder(const std::string& name, std::span<const std::string> files) const noexcept;

 private:
  friend class FolderLock;

  File(FileDescriptor descriptor, std::filesystem::path path)
      : descriptor_(std::move(descriptor)), path_(std::move(path)) {}

  FileDescriptor OpenEntry(const std::string& name, int flags) const;

  FileDescriptor descriptor_;
  std::filesystem::path path_;
  std::uint64_t appended_ = 0;
};

// Keeps other saves out of a folder, which must outlive it. The lock is on a file, since NFS passes
// only a lock on a file that is open for writing to its other clients.
class FolderLock {
 public:
  explicit FolderLock(const File& folder);  // Throws kFailedPrecondition if another holds it.
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  const File& folder_;
  FileDescriptor file_;
};

}  // namespace gradkv
