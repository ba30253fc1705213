#pragma once

#include <string>
#include <vector>

namespace gradkv::cli {

using Row = std::vector<std::string>;

// A line for each row, with the first column aligned left and the others right. Rows may be short.
std::string FormatTable(const std::vector<Row>& rows);

}  // namespace gradkv::cli
