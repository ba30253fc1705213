#pragma once

#include <cstddef>
#include <functional>
#include <iosfwd>

#include "client/diagnose/readers/format.h"

namespace gradkv::diagnose {

constexpr std::size_t kLongestLine = 1 << 20;

struct LineCounts {
  bool binary = false;  // Then no line was read.
  std::size_t with_text = 0;
  std::size_t too_long = 0;  // These are skipped.
  std::size_t first_too_long = 0;
};

// Takes UTF-8, or UTF-16 or UTF-32 with a byte-order mark. A line ends at LF, CRLF or CR, the last
// being how progress bars redraw. A run of blank lines comes as one.
LineCounts ForEachLine(std::istream& input, const std::function<void(const Line&)>& take);

}  // namespace gradkv::diagnose
