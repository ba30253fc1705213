// The columns of CSV saved with `noheader`.
#include <algorithm>
#include <map>

#include "client/diagnose/readers/csv_layout.h"
#include "client/diagnose/readers/format.h"

namespace gradkv::diagnose {
namespace {

// A shape's letters.
constexpr char kTime = 't', kUuid = 'u', kBus = 'b', kModel = 'g', kSize = 's', kPercent = '%';
constexpr char kSmall = 'i', kLarge = 'I', kMissing = '-', kText = 'x', kOtherNumber = '.';
constexpr char kHost = 'h';

constexpr double kMostPercent = 100;   // Also more than a temperature or an index.
constexpr double kLeastTotal = 1900;   // Of a GPU, in MiB.
constexpr double kLeastContext = 64;   // A working GPU has more than this in use.
constexpr double kMostReserve = 0.07;  // The part of the total that is neither used nor free.

bool IsModel(std::string_view cell) {
  const auto makes = {"NVIDIA ", "Tesla ", "GeForce ", "Quadro ", "TITAN ",
                      "GRID ",   "RTX ",   "-SXM",     "-PCIE"};
  return std::ranges::any_of(makes, [cell](const char* make) { return Has(cell, make); });
}

char Letter(std::string_view cell, bool first) {
  if (Has(cell, ":") && ParseTime(cell)) return kTime;
  const std::string_view whole = cell;
  if (first) cell = WithoutPrefix(cell);
  if (IsMissing(cell)) return kMissing;
  if (cell.starts_with("GPU-")) return kUuid;
  if (ParseBusId(cell)) return kBus;
  if (IsModel(whole)) return kModel;
  if (const auto number = ParseWhole(cell)) return *number > kMostPercent ? kLarge : kSmall;
  if (std::string_view rest = cell; cell.ends_with("MiB") && TakeSize(rest, Marks::kEnglish)) {
    return kSize;
  }
  if (ParsePercent(cell)) return kPercent;
  return StartsWithDigit(cell) ? kOtherNumber : kText;
}

// One column of the rows.
struct Figures {
  std::size_t column = 0;
  std::vector<std::optional<double>> values = {};
  bool steady = true;  // The same for all rows of one model.
  Range range = {};
};

Figures Gather(std::span<const Cells> rows, std::size_t column, std::size_t model) {
  Figures figures{column};
  std::map<std::string_view, double> by_model;
  for (const Cells& row : rows) {
    std::string_view cell = column == 0 ? WithoutPrefix(row[0]) : row[column];
    const auto value = ParseNumber(cell.substr(0, cell.find_first_of(" %M")), Marks::kEnglish);
    figures.values.push_back(value);
    figures.range.Add(value);
    if (!value) continue;
    const std::string_view name =
        model == kNowhere ? "" : (model == 0 ? WithoutPrefix(row[0]) : row[model]);
    figures.steady &= by_model.try_emplace(name, *value).first->second == *value;
  }
  return figures;
}

// True if the figures count up from zero and start over, or repeat one GPU's index.
bool CountsGpus(const Figures& figures) {
  if (figures.range.least != 0) return false;
  return std::ranges::adjacent_find(figures.values, [](auto before, auto after) {
           return !before || !after || (*after != 0 && *after != *before + 1);
         }) == figures.values.end();
}

[[noreturn]] void RefuseToGuess() {
  throw Refusal(
      "these rows have no header, and their figures do not show which column is the memory in use. "
      "Put the query's fields on a line above them, as in \"index, memory.used, memory.total\", or "
      "run nvidia-smi without noheader.");
}

// Which of two columns that add up to the total is the memory in use.
std::size_t UsedOf(const Figures& a, const Figures& b, const Figures* utilization) {
  // Next to nothing is in use on an idle GPU, and next to nothing is free on a working one.
  int votes_for_a = 0;
  int votes_for_b = 0;
  for (std::size_t row = 0; utilization != nullptr && row < a.values.size(); ++row) {
    const bool idle = utilization->values[row] == 0.0;
    if (!utilization->values[row]) continue;
    if (a.values[row].value_or(kLeastContext) < kLeastContext) ++(idle ? votes_for_a : votes_for_b);
    if (b.values[row].value_or(kLeastContext) < kLeastContext) ++(idle ? votes_for_b : votes_for_a);
  }
  if ((votes_for_a > 0) == (votes_for_b > 0)) RefuseToGuess();
  return votes_for_a > 0 ? a.column : b.column;
}

bool AddUp(const Figures& total, const Figures& a, const Figures& b) {
  for (std::size_t row = 0; row < total.values.size(); ++row) {
    const auto all = total.values[row], first = a.values[row], second = b.values[row];
    if (!all || !first || !second) continue;
    const double rest = *all - *first - *second;
    if (rest < -2 || rest > kMostReserve * *all) return false;
  }
  return true;
}

void AssignMemory(std::vector<Figures> sizes, const Figures* utilization, bool units,
                  Layout& layout, std::string& assumed) {
  const auto column = [](std::size_t i) { return "column " + std::to_string(i + 1); };
  std::ranges::stable_sort(sizes, std::greater(), [](const Figures& f) { return f.range.sum; });
  const Figures& largest = sizes.front();
  const bool has_total = sizes.size() > 1 && largest.steady && largest.range.least >= kLeastTotal;
  std::size_t used = kNowhere;
  if (sizes.size() == 1 && units && !largest.steady) {
    used = largest.column;
  } else if (sizes.size() == 2 && has_total) {
    used = sizes[1].column;
  } else if (sizes.size() == 3 && has_total && AddUp(largest, sizes[1], sizes[2])) {
    used = UsedOf(sizes[1], sizes[2], utilization);
  } else {
    RefuseToGuess();
  }
  layout.columns[used].field = Field::kUsed;
  assumed = "There is no header, so " + column(used) + " was taken for memory.used";
  if (has_total) {
    layout.columns[largest.column].field = Field::kTotal;
    assumed += ", " + column(largest.column) + " for memory.total";
  }
  if (utilization != nullptr)
    assumed += ", " + column(utilization->column) + " for utilization.gpu";
  assumed += ". If that is wrong, put the query's fields on a line above the rows.";
}

Field TextField(char letter) {
  switch (letter) {
    case kTime:
      return Field::kTime;
    case kUuid:
      return Field::kUuid;
    case kBus:
      return Field::kBus;
    default:
      return Field::kOther;
  }
}

}  // namespace

std::string Shape(const Cells& cells) {
  std::string shape;
  std::size_t words = 0;
  for (const std::string_view cell : cells) {
    shape += Letter(cell, shape.empty());
    if (shape.back() == kText && ++words > 1 + cells.size() / 4) return "";
  }
  const auto has = [&](std::string_view letters) {
    return shape.find_first_of(letters) != kNowhere;
  };
  const bool memory = has("s") || (has("ubg") && has("I-"));
  const bool bare_numbers =
      shape.size() > 1 && has("I") && shape.find_first_not_of("iI") == kNowhere;
  return memory || bare_numbers ? shape : "";
}

std::optional<Layout> GuessProcessLayout(std::string_view shape) {
  // Whatever names the time and the GPU, then the pid, perhaps a name, and the memory.
  const std::size_t pid = shape.find_first_not_of("tubg");
  if (pid == kNowhere) return std::nullopt;
  const std::string_view rest = shape.substr(pid);
  if (!IsAnyOf(rest, {"Is", "Ixs", "ixs", "I-s", "Ix-", "IxI", "Ixi"})) return std::nullopt;
  Layout layout;
  for (const char letter : shape) layout.columns.push_back({TextField(letter)});
  layout.columns[pid].field = Field::kPid;
  layout.columns[pid + 1].field = Field::kName;
  layout.columns.back().field = Field::kUsed;
  return layout;
}

Layout GuessGpuLayout(std::span<const Cells> rows, std::string& assumed) {
  std::string shape(rows.front().size(), kMissing);
  for (const Cells& row : rows) {
    for (std::size_t i = 0; i < shape.size(); ++i) {
      const char letter = Letter(row[i], i == 0);
      if (shape[i] == kMissing || (shape[i] == kSmall && letter == kLarge)) shape[i] = letter;
    }
  }
  // A script may put the host first. nvidia-smi's own words start with a capital.
  const std::string_view start = WithoutPrefix(rows.front().front());
  if (shape[0] == kText && IsHostName(start) && start.front() >= 'a') shape[0] = kHost;
  const bool units = shape.find(kSize) != kNowhere;
  const std::size_t model = shape.find(kModel);
  Layout layout;
  std::vector<Figures> sizes;
  std::vector<Figures> percents;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    Field field = i == model ? Field::kName : TextField(shape[i]);
    if (shape[i] == kHost) field = Field::kHost;
    if (shape[i] == (units ? kSize : kLarge)) sizes.push_back(Gather(rows, i, model));
    if (shape[i] == kPercent) percents.push_back(Gather(rows, i, model));
    // Further on, a column of zeros is more likely an idle GPU's figure.
    if (shape[i] == kSmall && shape.find_first_not_of("htubg") == i) {
      const Figures figures = Gather(rows, i, model);
      const bool first = shape.find_first_not_of("ht") == i;
      if (CountsGpus(figures) && (first || figures.range.most > 0)) field = Field::kIndex;
    }
    layout.columns.push_back({field});
  }
  if (sizes.empty()) return layout;  // Unified memory, where all of them are "[N/A]".
  const bool names_gpus = shape.find_first_of("ubg") != kNowhere || layout.has(Field::kIndex);
  if (!units && !names_gpus && shape.size() > 3) RefuseToGuess();
  // Queries put utilization.gpu before utilization.memory. A third would be the fan, anywhere.
  const Figures* const utilization =
      percents.empty() || percents.size() > 2 ? nullptr : &percents[0];
  if (utilization != nullptr) layout.columns[utilization->column].field = Field::kUtilization;
  AssignMemory(std::move(sizes), utilization, units, layout, assumed);
  return layout;
}

}  // namespace gradkv::diagnose
