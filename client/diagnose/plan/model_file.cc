#include "client/diagnose/plan/model_file.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "common/core/error.h"
#include "common/core/limits.h"

namespace gradkv::diagnose {

ModelFile::ModelFile(const std::filesystem::path& path) : name_(path.string()) {
  std::error_code error;
  const bool regular = std::filesystem::is_regular_file(path, error);
  // Opening a pipe could wait for ever.
  if (!regular && !error) throw Refusal("is not a regular file. Pass the model's own file.");
  if (!error) size_ = std::filesystem::file_size(path, error);
  if (!error) stream_.open(path, std::ios::binary);
  if (!error && !stream_) error = {errno, std::generic_category()};
  if (error) {
    throw Refusal(
        fmt::format("cannot be read: {}. Check the path, or use --params.", error.message()));
  }
}

std::string ModelFile::Peek(std::size_t most) {
  std::string bytes = Read(std::min(most, left()));
  position_ -= bytes.size();
  stream_.seekg(static_cast<std::streamoff>(position_));
  return bytes;
}

std::string ModelFile::Read(std::size_t bytes) {
  Require(bytes);
  std::string text(bytes, '\0');
  if (!stream_.read(text.data(), static_cast<std::streamsize>(bytes))) {
    throw Refusal("could not be read to its end. Check that nothing is writing it.");
  }
  position_ += bytes;
  return text;
}

void ModelFile::Skip(std::size_t bytes) {
  Require(bytes);
  position_ += bytes;
  stream_.seekg(static_cast<std::streamoff>(position_));
}

void ModelFile::Require(std::size_t bytes) const {
  if (bytes <= left()) return;
  throw Refusal(
      fmt::format("is cut short: it has {} bytes, and needs at least {} more. Fetch or save it "
                  "again.",
                  size_, bytes - left()));
}

std::size_t ModelFile::CountElements(std::span<const std::uint64_t> shape) const {
  if (std::ranges::count(shape, 0U) > 0) return 0;
  std::size_t count = 1;
  for (const std::uint64_t extent : shape) {
    if (extent > kMaxParameters / count) {
      throw Damaged(fmt::format("a tensor has more than {} elements", kMaxParameters));
    }
    count *= extent;
  }
  return count;
}

void ModelFile::CheckTensorCount(std::size_t count) const {
  if (count <= kMaxKeys) return;
  throw Refusal(fmt::format(
      "lists {} tensors, and a store's limit is {} keys. For an estimate, use --params.", count,
      kMaxKeys));
}

Error ModelFile::Refusal(std::string_view predicate) const {
  return MakeError(ErrorCode::kInvalidArgument, "{} {}", QuoteName(name_), predicate);
}

Error ModelFile::Damaged(std::string_view how) const {
  return Refusal(fmt::format("is damaged: {}. Fetch or save it again.", how));
}

}  // namespace gradkv::diagnose
