#include "common/core/text.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "common/core/error.h"

namespace gradkv {

std::string_view Trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string Lower(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

std::vector<std::string> SplitList(std::string_view text) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const std::size_t comma = std::min(text.find(','), text.size());
    if (const auto part = Trim(text.substr(0, comma)); !part.empty()) parts.emplace_back(part);
    text.remove_prefix(std::min(comma + 1, text.size()));
  }
  return parts;
}

std::optional<std::string> GetEnv(const char* name) {
  const char* const value = std::getenv(name);
  if (value == nullptr || Trim(value).empty()) return std::nullopt;
  return std::string(Trim(value));
}

std::optional<int> GetEnvInt(const char* name) {
  const std::optional<std::string> text = GetEnv(name);
  if (!text) return std::nullopt;
  int number = 0;
  const char* const end = text->data() + text->size();
  const auto [rest, error] = std::from_chars(text->data(), end, number);
  if (error != std::errc() || rest != end) {
    throw MakeError(ErrorCode::kInvalidArgument, "{} is {}. Set it to a whole number, or unset it.",
                    name, Quote(*text));
  }
  return number;
}

}  // namespace gradkv
