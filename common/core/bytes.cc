#include "common/core/bytes.h"

#include <array>
#include <charconv>
#include <cmath>

#include "common/core/error.h"
#include "common/core/text.h"

namespace gradkv {
namespace {

// 0 for a word that is no unit.
double UnitBytes(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t power = std::string_view("kmgt").find(unit[0]);
  if (power == std::string_view::npos) return 0;
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000, power + 1);
  return unit.empty() || unit == "i" || unit == "ib" ? std::pow(1024, power + 1) : 0;
}

}  // namespace

std::string FormatBytes(std::size_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, unit == 0 ? 0 : 1, kUnits[unit]);
}

std::size_t ParseBytes(std::string_view text, std::string_view what) {
  const std::string lower = Lower(Trim(text));
  const char* const end = lower.data() + lower.size();
  double number = 0;
  const auto [rest, error] = std::from_chars(lower.data(), end, number);
  const double unit = UnitBytes(Trim({rest, end}));
  const double bytes = number * unit;
  if (error == std::errc() && unit > 0 && bytes >= 0 && bytes < 0x1p63) {
    return static_cast<std::size_t>(std::llround(bytes));
  }
  throw MakeError(ErrorCode::kInvalidArgument,
                  "{} is {}, which is not a size. Write bytes, or a number and a unit: 512MiB.",
                  what, Quote(text));
}

}  // namespace gradkv
