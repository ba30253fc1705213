#include "client/checkpoint/tensor_file.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <nlohmann/json.hpp>

#include "common/core/error.h"
#include "common/core/hash.h"
#include "common/core/tensor.h"

namespace gradkv {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

std::string SafetensorsName(DType dtype) {
  if (dtype == DType::kBFloat16) return "BF16";
  const char kind = !IsInteger(dtype) ? 'F' : dtype >= DType::kUInt8 ? 'U' : 'I';
  return fmt::format("{}{}", kind, 8 * DTypeSize(dtype));
}

}  // namespace

// The format allows no gaps, so wide elements come first to keep all aligned.
std::string LayOutTensors(std::vector<SavedKey*> keys, int array) {
  std::ranges::stable_sort(keys, std::greater(), [array](const SavedKey* key) {
    return DTypeSize(key->Layout(array).dtype);
  });
  nlohmann::json header;
  header["__metadata__"]["format"] = "pt";  // Transformers asks for this one.
  std::vector<std::uint64_t> begins;
  std::uint64_t end = 0;
  for (const SavedKey* const key : keys) {
    const TensorView layout = key->Layout(array);
    begins.push_back(std::exchange(end, end + layout.bytes()));
    header[EncodeText(key->name)] = {
        {"dtype", SafetensorsName(layout.dtype)},
        {"shape", std::vector(layout.shape.begin(), layout.shape.end())},
        {"data_offsets", {begins.back(), end}}};
  }
  std::string json = header.dump();
  const std::uint64_t length = RoundUp(json.size(), sizeof(std::uint64_t));
  json.resize(length, ' ');
  for (std::size_t i = 0; i < keys.size(); ++i) {
    keys[i]->offsets[array] = sizeof(length) + length + begins[i];
  }
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json;
}

void TensorWriter::Append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto part = bytes.first(std::min(bytes.size(), kChecksumEveryBytes - block_.size()));
    block_.insert(block_.end(), part.begin(), part.end());
    bytes = bytes.subspan(part.size());
    if (block_.size() == kChecksumEveryBytes) WriteBlock();
  }
}

void TensorWriter::WriteBlock() {
  saved_.bytes += block_.size();
  saved_.checksums.push_back(HashBytes(block_.data(), block_.size()));
  file_.Append(block_);
  block_.clear();
}

SavedFile TensorWriter::Finish() {
  if (!block_.empty()) WriteBlock();
  file_.Sync();
  return saved_;
}

TensorReader::TensorReader(File file, SavedFile saved)
    : file_(std::move(file)), saved_(std::move(saved)) {
  if (const std::uint64_t bytes = file_.Size(); bytes != saved_.bytes) {
    throw MakeError(ErrorCode::kDataLoss, "{} has {} bytes, and was saved with {}.", file_.Name(),
                    bytes, saved_.bytes);
  }
}

void TensorReader::ReadBlock(std::size_t index) {
  if (index_ == index) return;
  index_.reset();
  const std::uint64_t begin = index * kChecksumEveryBytes;
  block_.resize(std::min<std::uint64_t>(kChecksumEveryBytes, saved_.bytes - begin));
  file_.Read(begin, block_);
  if (HashBytes(block_.data(), block_.size()) != saved_.checksums[index]) {
    throw MakeError(ErrorCode::kDataLoss,
                    "{} is damaged: bytes {} to {} do not match their checksum.", file_.Name(),
                    begin, begin + block_.size());
  }
  index_ = index;
}

void TensorReader::Read(std::uint64_t offset, std::span<std::byte> into) {
  while (!into.empty()) {
    ReadBlock(offset / kChecksumEveryBytes);
    const auto rest = std::span(block_).subspan(offset % kChecksumEveryBytes);
    const std::size_t count = std::min(rest.size(), into.size());
    std::ranges::copy(rest.first(count), into.begin());
    into = into.subspan(count);
    offset += count;
  }
}

void TensorReader::DropBlock() {
  index_.reset();
  block_ = std::vector<std::byte>();
}

}  // namespace gradkv
