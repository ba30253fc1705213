// What the readers of model files share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/diagnose/plan/model.h"
#include "gradkv/error.h"

namespace gradkv::diagnose {

// A regular file, read from front to back. A length that the file only claims allocates nothing.
class ModelFile {
 public:
  explicit ModelFile(const std::filesystem::path& path);

  std::size_t left() const { return size_ - position_; }

  std::string Peek(std::size_t most);

  // These throw if the file ends first.
  std::string Read(std::size_t bytes);
  void Skip(std::size_t bytes);

  template <typename Integer>
  Integer ReadLittleEndian() {
    std::uint64_t value = 0;
    const std::string bytes = Read(sizeof(Integer));
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      value |= std::uint64_t{static_cast<unsigned char>(bytes[i])} << (8 * i);
    }
    return static_cast<Integer>(value);
  }

  // Both throw beyond the limits.
  std::size_t CountElements(std::span<const std::uint64_t> shape) const;
  void CheckTensorCount(std::size_t count) const;

  // `predicate` follows the file's name: "is empty."
  Error Refusal(std::string_view predicate) const;
  Error Damaged(std::string_view how) const;

 private:
  void Require(std::size_t bytes) const;

  std::string name_;
  std::ifstream stream_;
  std::size_t size_ = 0;
  std::size_t position_ = 0;
};

// Each gives the tensors in the order of their values in the file.
std::vector<ModelTensor> ReadSafetensors(ModelFile& file);
std::vector<ModelTensor> ReadMxnetParams(ModelFile& file);

// The names of the tensors in each shard, by the shard's file name.
std::map<std::string, std::vector<std::string>> ReadShardIndex(ModelFile& file);

}  // namespace gradkv::diagnose
