#include "common/core/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstdlib>

#include "common/core/error.h"

namespace gradkv {
namespace {

// The bytes in the first character, or zero if that is a control character or not UTF-8.
std::size_t PrintableLength(std::string_view text) {
  const auto first = static_cast<unsigned char>(text.front());
  if (first < 0x80) return first >= 0x20 && first != 0x7f ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(first));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  char32_t code = first & (0x7fU >> length);
  for (const char c : text.substr(1, length - 1)) {
    if ((c & 0xc0) != 0x80) return 0;
    code = (code << 6) | (c & 0x3fU);
  }
  constexpr std::array<char32_t, 5> kLeast = {0, 0, 0xa0, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code >= kLeast[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string printable;
  while (!text.empty()) {
    const std::size_t length = PrintableLength(text);
    if (length == 0)
      printable += fmt::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
    printable += text.substr(0, length);
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return printable;
}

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
