// A checkpoint's manifest is refused, or is written back as it was read and then loads. The
// checksums are made right first, or they would keep everything from the parser.
#include <algorithm>
#include <cstring>

#include "client/checkpoint/manifest.h"
#include "common/core/hash.h"
#include "common/core/text.h"
#include "fuzz.h"
#include "gradkv/store.h"

namespace gradkv::fuzz {
namespace {

constexpr std::size_t kMostFileBytes = 256 << 10;

std::optional<Manifest> Parse(std::string_view text) try {
  return ParseManifest(text);
} catch (const Error& error) {
  Require(error.code() == ErrorCode::kDataLoss || error.code() == ErrorCode::kFailedPrecondition,
          "a refusal blames the file", error.what());
  Require(Printable(error.what()) == error.what(), "a refusal is printable", error.what());
  return std::nullopt;
}

// Every file is the start of these bytes.
std::string_view Contents() {
  static const std::string contents = [] {
    std::string bytes(kMostFileBytes, '\0');
    for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i % 61);
    return bytes;
  }();
  return contents;
}

void WriteCheckpoint(const std::filesystem::path& folder, Manifest manifest) {
  manifest.folder = TensorFolderName(0);
  std::filesystem::create_directory(folder / manifest.folder);
  for (int array = 0; array < kNumArrays; ++array) {
    std::optional<SavedFile>& file = manifest.files[array];
    if (!file) continue;
    const std::string_view bytes = Contents().substr(0, file->bytes);
    file->checksums.front() = HashBytes(bytes.data(), bytes.size());
    WriteFile(folder / manifest.folder / (std::string(kArrayNames[array]) + ".safetensors"), bytes);
  }
  WriteFile(folder / "manifest.json", FormatManifest(manifest));
}

void CheckLoad(const Manifest& manifest) {
  WriteCheckpoint(Scratch(), manifest);
  const bool whole = std::ranges::all_of(
      manifest.files, [](const auto& file) { return !file || file->bytes <= kMostFileBytes; });
  Store kv = Store::Create("local", {.rank = 0, .world_size = 1});
  try {
    Require(kv.Load(Scratch()) == manifest.metadata, "a load returns the metadata");
  } catch (const Error& error) {
    Require(error.code() == ErrorCode::kDataLoss || error.code() == ErrorCode::kFailedPrecondition,
            "a refusal blames the checkpoint", error.what());
    return kv.Barrier();  // The store is still usable.
  }
  Require(whole, "a truncated file is refused");
  for (const SavedKey& key : manifest.keys) {
    const Tensor value = kv.Pull(key.name);
    Require(value.shape == key.shape && value.dtype == key.dtype, "a key has its saved layout");
    Require(std::string_view(static_cast<const char*>(value.data), value.bytes()) ==
                Contents().substr(key.offsets[0].value_or(0), value.bytes()),
            "a key has its saved value");
    if (key.optimizer) kv.PushPull(key.name, value, value);  // Its state suits its rule.
  }
}

}  // namespace

void Try(std::string_view input) {
  const std::optional<Manifest> manifest = Parse(SealManifest(std::string(input)));
  if (!manifest) return;
  const std::string text = FormatManifest(*manifest);
  Require(Parse(text) == manifest, "what is written is read back the same", text);
  CheckLoad(*manifest);
}

}  // namespace gradkv::fuzz
