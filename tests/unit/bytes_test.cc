#include "common/core/bytes.h"

#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "tests/conformance/expect.h"

namespace gradkv {
namespace {

TEST(ParseBytes, ReadsBinaryAndDecimalUnitsInEitherCase) {
  const std::vector<std::pair<const char*, std::size_t>> sizes = {{"0", 0},
                                                                  {"4096", 4096},
                                                                  {"12B", 12},
                                                                  {"1e3", 1000},
                                                                  {"2kB", 2000},
                                                                  {"2K", 2048},
                                                                  {"2Ki", 2048},
                                                                  {"512MiB", 536'870'912},
                                                                  {"512mib", 536'870'912},
                                                                  {" 1.5 GB\n", 1'500'000'000},
                                                                  {"4.1GB", 4'100'000'000},
                                                                  {"0.5g", 536'870'912},
                                                                  {"3TiB", 3'298'534'883'328}};
  for (const auto& [text, bytes] : sizes) EXPECT_EQ(ParseBytes(text, "size"), bytes) << text;
}

TEST(ParseBytes, RefusesAnythingElseAndNamesTheSetting) {
  for (const std::string text : {"", "MiB", "-1", "-1GB", "1 2", "1,5GB", "5 megs", "1KiBs", "0x10",
                                 "nan", "inf", "1e30", "1e999", "9000000TiB"}) {
    conformance::ExpectError(ErrorCode::kInvalidArgument, {"memory_limit", '"' + text + '"'},
                             [&] { ParseBytes(text, "memory_limit"); });
  }
}

TEST(FormatBytes, UsesTheLargestUnitThatFits) {
  EXPECT_EQ(FormatBytes(0), "0 B");
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(1024), "1.0 KiB");
  EXPECT_EQ(FormatBytes(1'572'864), "1.5 MiB");
  EXPECT_EQ(FormatBytes(std::size_t{1} << 62U), "4096.0 PiB");
}

}  // namespace
}  // namespace gradkv
