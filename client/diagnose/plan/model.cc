#include "client/diagnose/plan/model.h"

#include <algorithm>
#include <set>
#include <system_error>
#include <utility>

#include "client/diagnose/plan/model_file.h"
#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv::diagnose {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

enum class Format : std::uint8_t { kSafetensors, kShardIndex, kMxnetParams };

constexpr std::string_view kConvert =
    "Save the weights with safetensors.torch.save_model, or count them and use --params.";

// A safetensors file has no magic number, and its header's length can spell any short one. So its
// mark, a length below 4 GiB and then a brace, is looked for first.
Format Recognise(ModelFile& file) {
  const std::string head = file.Peek(256);
  const bool brace_after_length = head.size() > 8 && head[8] == '{' && head.find('\0') < 8;
  if (brace_after_length && head.substr(4, 4) == "\0\0\0\0"sv) return Format::kSafetensors;
  if (head.starts_with("\x12\x01\0\0\0\0\0\0"sv)) return Format::kMxnetParams;

  const std::string_view text =
      Trim(std::string_view(head).substr(head.starts_with("\xef\xbb\xbf") ? 3 : 0));
  if (text.starts_with('{')) return Format::kShardIndex;
  if (text.starts_with("version https://git-lfs.")) {
    throw file.Refusal("is a Git LFS pointer, not the model. Run `git lfs pull` to fetch it.");
  }
  if (head.starts_with("PK\3\4")) {
    throw file.Refusal(fmt::format(
        "is a zip archive, such as a PyTorch pickle or an .npz, which is not read. {}", kConvert));
  }
  if (head.size() > 1 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5) {
    throw file.Refusal(fmt::format(
        "is a pickle, such as a PyTorch checkpoint, which only running it can read. {}", kConvert));
  }
  if (brace_after_length) return Format::kSafetensors;  // Its reader says what is wrong.
  throw file.Refusal(fmt::format(
      "is {}. Pass a .safetensors file, a sharded model's index.json or folder, or an MXNet "
      ".params file; or use --params.",
      head.empty() ? "empty" : "not a kind of model file that is known"));
}

fs::path FindInFolder(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with('.')) names.insert(name);
  }
  // The last three are found only so that the user hears why they will not do.
  for (const std::string_view ending :
       {".safetensors.index.json", ".safetensors", ".params", "model.bin", ".pt", ".pth"}) {
    const auto matches = [ending](const std::string& name) { return name.ends_with(ending); };
    const auto first = std::ranges::find_if(names, matches);
    if (first == names.end()) continue;
    const auto second = std::find_if(std::next(first), names.end(), matches);
    if (second == names.end()) return folder / *first;
    throw MakeError(ErrorCode::kInvalidArgument,
                    "the folder {} has both {} and {}. Pass one file, or for shards their "
                    "index.json.",
                    QuoteName(folder.string()), QuoteName(*first), QuoteName(*second));
  }
  throw MakeError(
      ErrorCode::kInvalidArgument, "the folder {} {}. Pass the model's file, or use --params.",
      QuoteName(folder.string()),
      error ? "cannot be read: " + error.message() : "has no .safetensors or .params file");
}

std::vector<ModelTensor> ReadShards(ModelFile& index, const fs::path& folder) {
  std::vector<ModelTensor> tensors;
  for (const auto& [shard_name, listed] : ReadShardIndex(index)) {
    const fs::path relative(shard_name);
    if (relative.is_absolute() || std::ranges::count(relative, fs::path("..")) > 0) {
      throw index.Damaged(fmt::format("the shard {} is outside its folder", QuoteName(shard_name)));
    }
    ModelFile shard(folder / relative);
    if (Recognise(shard) != Format::kSafetensors) {
      throw index.Damaged(fmt::format("the shard {} is not safetensors", QuoteName(shard_name)));
    }
    std::set<std::string> missing(listed.begin(), listed.end());
    for (ModelTensor& tensor : ReadSafetensors(shard)) {
      if (missing.erase(tensor.name) > 0) tensors.push_back(std::move(tensor));
    }
    if (!missing.empty()) {
      throw index.Damaged(fmt::format("it puts {} in {}, which has no such tensor",
                                      QuoteName(*missing.begin()), QuoteName(shard_name)));
    }
  }
  return tensors;
}

}  // namespace

std::vector<ModelTensor> ReadModel(const fs::path& path) {
  std::error_code ignored;  // Opening the file reports it.
  const fs::path found = fs::is_directory(path, ignored) ? FindInFolder(path) : path;
  ModelFile file(found);
  const Format format = Recognise(file);
  std::vector<ModelTensor> tensors = format == Format::kSafetensors ? ReadSafetensors(file)
                                     : format == Format::kMxnetParams
                                         ? ReadMxnetParams(file)
                                         : ReadShards(file, found.parent_path());
  if (found != path && format == Format::kSafetensors && IsNamedAsShard(found)) {
    throw file.Refusal("is one shard, and its folder has no index.json. Fetch the whole model.");
  }
  std::size_t elements = 0;
  for (const ModelTensor& tensor : tensors) elements += tensor.size;
  if (elements > kMaxParameters) {
    throw file.Damaged(fmt::format("its tensors have more than {} elements", kMaxParameters));
  }
  return tensors;
}

std::string QuoteName(std::string_view name) {
  constexpr std::size_t kMostBytes = 512;
  return Quote(name.substr(0, kMostBytes)) + (name.size() > kMostBytes ? "..." : "");
}

bool IsNamedAsShard(const fs::path& path) {
  const std::string name = path.filename().string();
  const std::size_t of = name.rfind("-of-0");
  return of != std::string::npos && !name.substr(of).starts_with("-of-00001.");
}

}  // namespace gradkv::diagnose
