#pragma once

#include <iosfwd>
#include <string_view>

#include "client/diagnose/readings.h"

namespace gradkv::diagnose {

// Reads saved or pasted readings in any known format, which the content decides. `name` stands for
// the input in errors, as it is. Throws gradkv::Error if there is no reading, or if one is
// ambiguous.
Readings Read(std::istream& input, std::string_view name);

}  // namespace gradkv::diagnose
