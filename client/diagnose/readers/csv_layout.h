// What the columns of nvidia-smi's CSV are: from its header, or else from what the cells hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/diagnose/readers/scan.h"

namespace gradkv::diagnose {

enum class Field : std::uint8_t {
  kOther,
  // Text.
  kTime,
  kHost,
  kUuid,
  kBus,
  kName,
  kMig,
  kDisplay,
  // Numbers.
  kIndex,
  kPid,
  kUtilization,
  // Sizes.
  kTotal,
  kUsed,
  kFree,
  kReserved,
  kRx,
  kTx,
};

using Cells = std::vector<std::string_view>;

struct Layout {
  struct Column {
    Field field = Field::kOther;
    double unit = 1;  // In MiB, for a cell that gives none.
  };

  char separator = ',';
  std::vector<Column> columns = {};

  std::size_t Find(Field field) const;  // Or kNowhere.
  bool has(Field field) const { return Find(field) != kNowhere; }
};

// Trimmed, and without their quotes. nvidia-smi quotes nothing, but a spreadsheet may.
void SplitCells(std::string_view line, char separator, Cells& cells);

// The end of a row's first cell, where a log may have put a prefix.
std::string_view WithoutPrefix(std::string_view cell);

// "[N/A]" and its like.
bool IsMissing(std::string_view cell);

std::optional<Layout> ParseHeader(std::string_view line);

// A row without a header, as one letter a cell. Empty if it is not like nvidia-smi's.
std::string Shape(const Cells& cells);

// If the shape is that of --query-compute-apps.
std::optional<Layout> GuessProcessLayout(std::string_view shape);

// From rows of --query-gpu with the same number of cells. Says in `assumed` what it took the memory
// columns for, and refuses if the figures leave that open.
Layout GuessGpuLayout(std::span<const Cells> rows, std::string& assumed);

}  // namespace gradkv::diagnose
