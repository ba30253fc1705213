// libFuzzer's way into a target.
#include <cstddef>
#include <cstdint>

#include "fuzz.h"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  return setenv("GRADKV_LOG", "off", /*replace=*/0);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  gradkv::fuzz::Try({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
