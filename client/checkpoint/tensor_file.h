// One array of all keys, as a safetensors file with a checksum for each block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/checkpoint/file.h"
#include "client/checkpoint/manifest.h"

namespace gradkv {

// Gives the array of each of these keys its offset, and returns the header that comes before them.
std::string LayOutTensors(std::vector<SavedKey*> keys, int array);

class TensorWriter {
 public:
  explicit TensorWriter(File file) : file_(std::move(file)) {}

  void Append(std::span<const std::byte> bytes);
  SavedFile Finish();  // Returns once the file is on the disk.

 private:
  void WriteBlock();

  File file_;
  std::vector<std::byte> block_;
  SavedFile saved_;
};

// Every byte that it returns has just matched its checksum. Otherwise it throws kDataLoss.
class TensorReader {
 public:
  TensorReader(File file, SavedFile saved);

  std::size_t num_blocks() const { return saved_.checksums.size(); }
  void ReadBlock(std::size_t index);
  void Read(std::uint64_t offset, std::span<std::byte> into);
  void DropBlock();  // Frees its memory.

 private:
  File file_;
  SavedFile saved_;
  std::vector<std::byte> block_;
  std::optional<std::size_t> index_;  // Of that block.
};

}  // namespace gradkv
