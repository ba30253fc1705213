#include "client/checkpoint/manifest.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "common/core/error.h"
#include "common/core/hash.h"
#include "common/core/limits.h"
#include "common/core/tensor.h"
#include "common/core/text.h"
#include "common/engine/rows.h"
#include "common/optim/optimizer.h"

namespace gradkv {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kFolderPrefix = "tensors-";
constexpr std::string_view kHexPrefix = "hex:";
constexpr std::string_view kHexDigits = "0123456789abcdef";
constexpr std::size_t kHashDigits = 16;
constexpr std::uint64_t kMostSteps = std::uint64_t{1} << 53;  // The rules count in doubles.

template <typename... Args>
Error Damaged(fmt::format_string<Args...> format, Args&&... args) {
  return MakeError(ErrorCode::kDataLoss, "is damaged: {}.",
                   fmt::format(format, std::forward<Args>(args)...));
}

// The checksum has held, so a later release wrote it.
Error Unknown(std::string_view kind, std::string_view name) {
  return MakeError(ErrorCode::kFailedPrecondition,
                   "has an unknown {} {}, from a later release. Upgrade gradkv.", kind,
                   Quote(name.substr(0, kMaxNameBytes)));
}

std::string Hex(std::uint64_t hash) { return fmt::format("{:016x}", hash); }

template <typename T>
T FromHex(std::string_view digits) {
  if (digits.size() != 2 * sizeof(T) || digits.find_first_not_of(kHexDigits) != digits.npos) {
    throw Damaged("it has bad hexadecimal digits");
  }
  T value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
  return value;
}

std::string DecodeText(std::string_view text) {
  if (!text.starts_with(kHexPrefix)) return std::string(text);
  std::string bytes;
  for (std::size_t i = kHexPrefix.size(); i < text.size(); i += 2) {
    bytes += static_cast<char>(FromHex<std::uint8_t>(text.substr(i, 2)));
  }
  return bytes;
}

// Where the checksum's digits begin, or npos.
std::size_t FindChecksum(std::string_view text) {
  constexpr std::string_view kField = "\"checksum\"";
  const std::size_t field = text.find(kField);
  const std::size_t quote = field == text.npos ? field : text.find('"', field + kField.size());
  return quote == text.npos || text.size() - quote <= kHashDigits ? text.npos : quote + 1;
}

// Leaves out what an editor or a checkout may change: a byte-order mark, and the white space
// outside strings.
template <typename Visitor>
void ForEachBareByte(std::string_view text, const Visitor& visit) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  bool quoted = false;
  bool escaped = false;
  for (const char c : text) {
    if (quoted || (c != ' ' && c != '\t' && c != '\r' && c != '\n')) visit(c, quoted);
    if (c == '"' && !escaped) quoted = !quoted;
    escaped = quoted && c == '\\' && !escaped;
  }
}

std::uint64_t Checksum(std::string_view text) {
  std::string bare;
  bare.reserve(text.size());
  ForEachBareByte(text, [&](char c, bool /*quoted*/) { bare += c; });
  if (const std::size_t at = FindChecksum(bare); at != bare.npos) {
    bare.replace(at, kHashDigits, kHashDigits, '0');
  }
  return HashBytes(bare.data(), bare.size());
}

// A tree of JSON takes up to 50 times its text, so a text that cannot be a manifest gets none.
bool HasTooManyValues(std::string_view text) {
  constexpr std::size_t kMostValues = std::size_t{8} << 20;
  std::size_t values = 0;
  ForEachBareByte(text, [&](char c, bool quoted) {
    if (!quoted && (c == ',' || c == '[' || c == '{')) ++values;
  });
  return values > kMostValues;
}

// Every setting is written, so that no later change of a default can change a saved run. The files
// have float32 state, so that state_dtype needs no word.
Json ToJson(const Optimizer& optimizer) {
  Json json = {{"rule", RuleName(optimizer)}};
  std::visit(
      [&](const auto& rule) {
        ForEachField(rule, [&](std::string_view name, auto value) {
          if constexpr (std::is_enum_v<decltype(value)>) {
            if (value != StateDType::kFloat32) json[name] = StateDTypeName(value);
          } else {
            json[name] = std::isinf(static_cast<double>(value)) ? Json() : Json(value);
          }
        });
      },
      optimizer);
  return json;
}

const Json& Field(const Json& object, std::string_view name, Json::value_t type) {
  const auto found = object.find(name);
  if (found == object.end() || found->type() != type) {
    throw Damaged("{} is missing or has the wrong type", Quote(name));
  }
  return *found;
}

std::uint64_t Count(const Json& object, std::string_view name) {
  return Field(object, name, Json::value_t::number_unsigned).get<std::uint64_t>();
}

const std::string& Text(const Json& object, std::string_view name) {
  return Field(object, name, Json::value_t::string).get_ref<const std::string&>();
}

bool Flag(const Json& object, std::string_view name) {
  return Field(object, name, Json::value_t::boolean).get<bool>();
}

int ArrayNamed(std::string_view name) {
  const auto* const found = std::ranges::find(kArrayNames, name);
  if (found == kArrayNames.end()) throw Unknown("array", name);
  return static_cast<int>(found - kArrayNames.begin());
}

DType DTypeNamed(std::string_view name) try { return ParseDType(name); } catch (const Error&) {
  throw Unknown("dtype", name);
}

Optimizer ReadOptimizer(const Json& json) {
  std::optional<Optimizer> optimizer = RuleNamed(Text(json, "rule"));
  if (!optimizer) throw Unknown("optimizer", Text(json, "rule"));
  std::size_t known = 1;
  const auto read = [&]<typename T>(std::string_view name, T& field) {
    const auto found = json.find(name);
    if (found == json.end()) return;  // A setting that a later release added.
    ++known;
    if constexpr (std::is_same_v<T, bool>) {
      field = Flag(json, name);
    } else if constexpr (std::is_enum_v<T>) {
      field = ParseStateDType(Text(json, name), name);
    } else if (found->is_number() || found->is_null()) {
      field = found->is_null() ? kNoClip : found->get<double>();
    } else {
      throw Damaged("{} is not a number", Quote(name));
    }
  };
  std::visit([&](auto& rule) { ForEachField(rule, read); }, *optimizer);
  if (known != json.size()) throw Unknown("setting of", RuleName(*optimizer));
  ValidateScheduled(*optimizer);
  return *optimizer;
}

std::optional<Optimizer> Indexed(const Json& object, std::string_view name,
                                 const std::vector<Optimizer>& optimizers) {
  if (const auto found = object.find(name); found != object.end() && found->is_null()) return {};
  const std::uint64_t index = Count(object, name);
  if (index >= optimizers.size()) throw Damaged("it has no optimizer {}", index);
  return optimizers[index];
}

SavedFile ReadFile(const Json& json) {
  SavedFile file{Count(json, "bytes"), {}};
  for (const Json& each : Field(json, "checksums", Json::value_t::array)) {
    file.checksums.push_back(
        FromHex<std::uint64_t>(each.is_string() ? each.get<std::string>() : ""));
  }
  if (file.bytes == 0 || file.checksums.size() != ((file.bytes - 1) / kChecksumEveryBytes) + 1) {
    throw Damaged("a file's size and checksums do not match");
  }
  return file;
}

SavedKey ReadKey(const Json& json, const std::vector<Optimizer>& optimizers) {
  SavedKey key{.name = DecodeText(Text(json, "name")),
               .dtype = DTypeNamed(Text(json, "dtype")),
               .shape = {},
               .table = Flag(json, "table"),
               .optimizer = Indexed(json, "optimizer", optimizers),
               .by_name = Flag(json, "by_name"),
               .steps = Count(json, "steps")};
  CheckNameLength("key", key.name);
  if (key.steps > kMostSteps) throw Damaged("{} has too many steps", Quote(key.name));
  for (const Json& extent : Field(json, "shape", Json::value_t::array)) {
    key.shape.push_back(extent.is_number_unsigned() ? extent.get<std::int64_t>() : -1);
  }
  CheckShape(key.dtype, key.shape);
  const Json& offsets = Field(json, "offsets", Json::value_t::object);
  for (const auto& item : offsets.items()) {
    key.offsets[ArrayNamed(item.key())] = Count(offsets, item.key());
  }
  const bool has_rule = key.optimizer && !std::holds_alternative<Sum>(*key.optimizer);
  if (!key.offsets[0] || !IsSummable(key.dtype) ||
      (!IsTrainable(key.dtype) && (has_rule || offsets.size() > 1))) {
    throw Damaged("the arrays or the rule of {} do not suit its dtype", Quote(key.name));
  }
  return key;
}

// No two arrays share bytes, so a load makes no more than the files hold.
void CheckPlaces(const Manifest& manifest, int array) {
  const std::optional<SavedFile>& file = manifest.files[array];
  std::uint64_t end = 0;
  for (const std::size_t index : manifest.KeysIn(array)) {
    const SavedKey& key = manifest.keys[index];
    const std::uint64_t begin = key.offsets[array].value_or(0);
    const std::size_t bytes = key.Layout(array).bytes();
    if (!file || begin > file->bytes || bytes > file->bytes - begin || (bytes > 0 && begin < end)) {
      throw Damaged("{} does not lie in its file", Quote(key.name));
    }
    end = std::max(end, begin + bytes);
  }
}

Manifest ReadManifest(const Json& json) {
  std::vector<Optimizer> optimizers;
  for (const Json& each : Field(json, "optimizers", Json::value_t::array)) {
    optimizers.push_back(ReadOptimizer(each));
  }
  Manifest manifest{.folder = Text(json, "folder"),
                    .files = {},
                    .default_optimizer = Indexed(json, "default_optimizer", optimizers),
                    .keys = {},
                    .metadata = DecodeText(Text(json, "metadata")),
                    .adapter = json.contains("adapter") ? DecodeText(Text(json, "adapter")) : ""};
  if (!IsTensorFolderName(manifest.folder)) throw Damaged("its folder is not one of gradkv's");
  for (const auto& item : Field(json, "files", Json::value_t::object).items()) {
    manifest.files[ArrayNamed(item.key())] = ReadFile(item.value());
  }
  const Json& keys = Field(json, "keys", Json::value_t::array);
  if (keys.size() > kMaxKeys) throw Damaged("it has over {} keys, which is the limit", kMaxKeys);
  std::unordered_set<std::string> names;
  for (const Json& each : keys) {
    const SavedKey& key = manifest.keys.emplace_back(ReadKey(each, optimizers));
    if (!names.insert(key.name).second) throw Damaged("it has {} twice", Quote(key.name));
  }
  for (int array = 0; array < kNumArrays; ++array) CheckPlaces(manifest, array);
  return manifest;
}

}  // namespace

TensorView SavedKey::Layout(int array) const {
  const bool by_row = static_cast<Array>(array) == Array::kSquares && optimizer &&
                      IsRowWise(*optimizer) && !shape.empty();
  return {.dtype = DTypeOf(static_cast<Array>(array), dtype),
          .shape = by_row ? Shape{shape.front(), 1} : shape};
}

std::vector<std::size_t> Manifest::KeysIn(int array) const {
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < keys.size(); ++index) {
    if (keys[index].offsets[array]) indices.push_back(index);
  }
  std::ranges::stable_sort(indices, {}, [&](std::size_t i) { return keys[i].offsets[array]; });
  return indices;
}

std::string FormatManifest(const Manifest& manifest) {
  using Ordered = nlohmann::ordered_json;
  Ordered optimizers = Ordered::array();
  std::map<Json, std::size_t> indices;  // Most keys share a rule, so each is written once.
  const auto index_of = [&](const std::optional<Optimizer>& optimizer) -> Ordered {
    if (!optimizer) return nullptr;
    const auto [place, added] = indices.emplace(ToJson(*optimizer), optimizers.size());
    if (added) optimizers.emplace_back(place->first);
    return place->second;
  };
  Ordered json = {{"format", kCheckpointFormat},
                  {"version", kCheckpointVersion},
                  {"checksum", Hex(0)},
                  {"metadata", EncodeText(manifest.metadata)}};
  if (!manifest.adapter.empty()) json["adapter"] = EncodeText(manifest.adapter);
  json["folder"] = manifest.folder;
  json["default_optimizer"] = index_of(manifest.default_optimizer);
  Ordered keys = Ordered::array();
  for (const SavedKey& key : manifest.keys) {
    Ordered offsets = Ordered::object();
    for (int array = 0; array < kNumArrays; ++array) {
      if (const auto offset = key.offsets[array])
        offsets[std::string(kArrayNames[array])] = *offset;
    }
    keys.push_back({{"name", EncodeText(key.name)},
                    {"dtype", DTypeName(key.dtype)},
                    {"shape", std::vector(key.shape.begin(), key.shape.end())},
                    {"table", key.table},
                    {"optimizer", index_of(key.optimizer)},
                    {"by_name", key.by_name},
                    {"steps", key.steps},
                    {"offsets", offsets}});
  }
  json["optimizers"] = std::move(optimizers);
  json["keys"] = std::move(keys);
  json["files"] = Ordered::object();
  for (int array = 0; array < kNumArrays; ++array) {
    const std::optional<SavedFile>& file = manifest.files[array];
    if (!file) continue;
    std::vector<std::string> checksums;
    std::ranges::transform(file->checksums, std::back_inserter(checksums), Hex);
    json["files"][std::string(kArrayNames[array])] = {{"bytes", file->bytes},
                                                      {"checksums", checksums}};
  }
  return SealManifest(json.dump(2));
}

// The version comes before the checksum, which a later version may work out differently.
Manifest ParseManifest(std::string_view text) {
  if (HasTooManyValues(text)) throw Damaged("it has more values than any manifest");
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) throw Damaged("it is not whole JSON in UTF-8");
  if (const auto format = json.find("format");
      format == json.end() || !format->is_string() ||
      format->get_ref<const std::string&>() != kCheckpointFormat) {
    throw Error(ErrorCode::kDataLoss, "is damaged, or is another program's.");
  }
  if (const std::uint64_t version = Count(json, "version"); version > kCheckpointVersion) {
    throw MakeError(ErrorCode::kFailedPrecondition,
                    "has format version {}, and this gradkv reads version {}. Upgrade gradkv.",
                    version, kCheckpointVersion);
  }
  if (Text(json, "checksum") != Hex(Checksum(text)) || Count(json, "version") == 0) {
    throw Damaged("it does not match its checksum");
  }
  try {
    return ReadManifest(json);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kDataLoss || error.code() == ErrorCode::kFailedPrecondition)
      throw;
    throw MakeError(ErrorCode::kDataLoss, "is damaged: {}", error.what());
  }
}

// A crash or a full disk leaves a file cut short, or zeros.
bool WasManifest(std::string_view text) {
  const std::string start = fmt::format(R"({{"format":"{}")", kCheckpointFormat);
  std::string head(text.substr(0, 256));
  std::erase_if(head, [](char c) { return c <= ' ' || c > '~'; });
  const bool blank = text.find_first_not_of('\0') == text.npos;
  return blank || (!head.empty() && (head.starts_with(start) || start.starts_with(head)));
}

std::string SealManifest(std::string text) {
  if (const std::size_t at = FindChecksum(text); at != text.npos) {
    text.replace(at, kHashDigits, Hex(Checksum(text)));
  }
  return text;
}

std::string TensorFolderName(std::uint64_t number) {
  return std::string(kFolderPrefix) + Hex(number);
}

bool IsTensorFolderName(std::string_view name) {
  return name.starts_with(kFolderPrefix) && name.size() == kFolderPrefix.size() + kHashDigits &&
         name.find_first_not_of(kHexDigits, kFolderPrefix.size()) == name.npos;
}

std::string EncodeText(std::string_view bytes) {
  if (bytes != "__metadata__" && !bytes.starts_with(kHexPrefix) && Printable(bytes) == bytes) {
    return std::string(bytes);
  }
  std::string text(kHexPrefix);
  for (const char c : bytes) text += fmt::format("{:02x}", static_cast<unsigned char>(c));
  return text;
}

}  // namespace gradkv
