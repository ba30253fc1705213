#include "client/checkpoint/folder.h"

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "client/checkpoint/path.h"
#include "common/core/bytes.h"
#include "common/core/error.h"
#include "common/core/limits.h"

namespace gradkv {
namespace {

constexpr const char* kManifest = "manifest.json";

std::string FileName(int array) { return fmt::format("{}.safetensors", kArrayNames[array]); }

void CheckManifestSize(std::string_view name, std::uint64_t bytes) {
  if (bytes <= kMaxManifestBytes) return;
  throw MakeError(ErrorCode::kResourceExhausted, "{} has {}, and the limit for a manifest is {}.",
                  name, FormatBytes(bytes), FormatBytes(kMaxManifestBytes));
}

std::optional<std::string> ReadManifest(const File& folder) {
  const std::optional<File> file = folder.Open(kManifest);
  if (!file) return std::nullopt;
  const std::uint64_t bytes = file->Size();
  CheckManifestSize(file->Name(), bytes);
  std::string text(bytes, '\0');
  file->Read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

std::vector<std::string> TensorFiles() {
  std::vector<std::string> files(kNumArrays);
  for (int array = 0; array < kNumArrays; ++array) files[array] = FileName(array);
  return files;
}

// Only what a save writes: anything else that the user has put there stays.
void RemoveTensors(const File& folder, const std::string& name) {
  std::vector<std::string> files = TensorFiles();
  files.emplace_back(kManifest);  // It goes last, as it came first.
  folder.RemoveFolder(name, files);
}

std::vector<std::string> TensorFolders(const File& folder) {
  std::vector<std::string> names = folder.List();
  std::erase_if(names, std::not_fn(IsTensorFolderName));
  return names;
}

// The manifest must be on the disk before what an older one named can go.
void RemoveAllBut(const File& folder, std::string_view kept) {
  folder.Sync();
  for (const std::string& name : TensorFolders(folder)) {
    if (name != kept) RemoveTensors(folder, name);
  }
}

std::uint64_t RandomNumber() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

// For a folder that has no manifest. A save may begin, end or be removed between two looks.
void RefuseLostManifest(const File& folder) {
  for (const std::string& name : TensorFolders(folder)) {
    const auto has = [&](const std::string& file) {
      return folder.Open(fmt::format("{}/{}", name, file)).has_value();
    };
    if (has(kManifest) || std::ranges::none_of(TensorFiles(), has) || has(kManifest)) continue;
    if (folder.Open(kManifest)) return;
    throw MakeError(ErrorCode::kDataLoss,
                    "{} has lost its {}, and still has a checkpoint's tensors in {}. To start "
                    "afresh, remove those.",
                    folder.Name(), kManifest, name);
  }
}

// Refuses what a save must not replace, and clears away what killed saves have left, or they would
// fill the disk. Returns a name for the new subfolder.
std::string Prepare(const File& folder) {
  std::optional<std::string> text;
  std::string in_use;
  try {
    text = ReadManifest(folder);
    if (text) in_use = ParseManifest(*text).folder;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kPermissionDenied || error.code() == ErrorCode::kInternal) throw;
    if (error.code() == ErrorCode::kFailedPrecondition) {
      throw MakeError(error.code(), "the checkpoint in {} {} Or save to another folder.",
                      folder.Name(), error.what());
    }
    // It is damaged, and there is no telling which files it needs. All stay until the commit.
    if (text && WasManifest(*text) && !TensorFolders(folder).empty()) {
      return TensorFolderName(RandomNumber());
    }
    throw MakeError(ErrorCode::kAlreadyExists,
                    "{} has a {} that is no checkpoint's. Save to another folder, or remove it.",
                    folder.Name(), kManifest);
  }
  if (!text) RefuseLostManifest(folder);
  RemoveAllBut(folder, in_use);
  return TensorFolderName(RandomNumber());
}

File BeginManifest(const File& folder, const std::string& name, const File& tensors) try {
  File manifest = tensors.Create(kManifest);
  tensors.Sync();
  return manifest;
} catch (const Error&) {
  RemoveTensors(folder, name);
  throw;
}

}  // namespace

NewCheckpoint::NewCheckpoint(const std::filesystem::path& folder)
    : folder_(File::MakeFolder(ResolveFolder(folder))),
      lock_(folder_),
      name_(Prepare(folder_)),
      tensors_(folder_.CreateFolder(name_)),
      manifest_(BeginManifest(folder_, name_, tensors_)) {}

NewCheckpoint::~NewCheckpoint() {
  if (!committed_) RemoveTensors(folder_, name_);
}

TensorWriter NewCheckpoint::Create(int array) const {
  return TensorWriter(tensors_.Create(FileName(array)));
}

void NewCheckpoint::Commit(Manifest manifest) {
  manifest.folder = name_;
  const std::string text = FormatManifest(manifest);
  CheckManifestSize("this one", text.size());
  manifest_.Append(std::as_bytes(std::span(text)));
  manifest_.Sync();
  tensors_.Sync();
  folder_.Sync();
  committed_ = true;  // From here on its files may be needed: a network's rename can fail and hold.
  tensors_.MoveInto(folder_, kManifest);
  RemoveAllBut(folder_, name_);
}

SavedCheckpoint::SavedCheckpoint(const std::filesystem::path& folder) {
  const std::optional<File> opened = File::OpenFolder(ResolveFolder(folder));
  for (std::optional<std::string> missing;;) {
    std::optional<std::string> text = opened ? ReadManifest(*opened) : std::nullopt;
    if (!opened || !text) {
      if (opened) RefuseLostManifest(*opened);
      throw MakeError(ErrorCode::kNotFound,
                      "there is no checkpoint in {}: {}. Pass the folder that a save was given.",
                      Quote(folder.native()),
                      opened ? "it has no manifest.json" : "rank 0 sees no such folder");
    }
    // A file goes missing also when another job's save ends just now, but then the text changes.
    if (missing && *text == text_) {
      throw MakeError(ErrorCode::kDataLoss, "{} is missing.", Quote((folder / *missing).native()));
    }
    text_ = std::move(*text);
    try {
      manifest_ = ParseManifest(text_);
    } catch (const Error& error) {
      throw MakeError(error.code(), "{} {}", Quote((folder / kManifest).native()), error.what());
    }
    missing = OpenFiles(*opened);
    if (!missing) return;
  }
}

std::optional<std::string> SavedCheckpoint::OpenFiles(const File& folder) {
  for (int array = 0; array < kNumArrays; ++array) {
    readers_[array].reset();
    const std::optional<SavedFile>& saved = manifest_.files[array];
    if (!saved) continue;
    std::string name = manifest_.folder + '/' + FileName(array);
    std::optional<File> file = folder.Open(name);
    if (!file) return name;
    readers_[array].emplace(std::move(*file), *saved);
  }
  return std::nullopt;
}

void SavedCheckpoint::Verify(const std::function<void()>& progress) {
  for (std::optional<TensorReader>& opened : readers_) {
    TensorReader* reader = opened ? &*opened : nullptr;
    if (reader == nullptr) continue;
    for (std::size_t index = 0; index < reader->num_blocks(); ++index) {
      reader->ReadBlock(index);
      progress();
    }
    reader->DropBlock();
  }
}

void SavedCheckpoint::Read(int array, std::uint64_t offset, std::span<std::byte> into) {
  for (int other = 0; other < kNumArrays; ++other) {
    std::optional<TensorReader>& reader = readers_[other];
    if (reader) other == array ? reader->Read(offset, into) : reader->DropBlock();
  }
}

}  // namespace gradkv
