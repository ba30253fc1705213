#include "common/core/error.h"

#include <gtest/gtest.h>

#include <cerrno>
#include <numeric>
#include <vector>

#include "tests/conformance/expect.h"

namespace gradkv {
namespace {

TEST(Quote, LeavesPrintableTextAlone) {
  EXPECT_EQ(Quote(""), R"("")");
  EXPECT_EQ(Quote("fc1.weight {0} 重み"), R"("fc1.weight {0} 重み")");
}

TEST(Quote, EscapesWhatCouldForgeALineOrDriveATerminal) {
  EXPECT_EQ(Quote(R"(a"b\c)"), R"("a\"b\\c")");
  EXPECT_EQ(Quote("a\r\n\x1b[2J\x7f"), R"("a\x0d\x0a\x1b[2J\x7f")");
  EXPECT_EQ(Quote(std::string_view("a\0b", 3)), R"("a\x00b")");
}

TEST(NameRanks, ListsAFewAndCountsTheRest) {
  const auto first = [](std::size_t count) {
    std::vector<int> ranks(count);
    std::iota(ranks.begin(), ranks.end(), 1);
    return NameRanks(ranks);
  };
  EXPECT_EQ(first(1), "rank 1");
  EXPECT_EQ(first(2), "ranks 1 and 2");
  EXPECT_EQ(first(9), "ranks 1, 2, 3, 4, 5, 6, 7, 8 and 9");
  EXPECT_EQ(first(10), "ranks 1, 2, 3, 4, 5, 6, 7, 8 and 2 more");
}

TEST(SystemError, NamesTheLimitToRaise) {
  const auto failing_with = [](int number) {
    return [number] {
      errno = number;
      throw SystemError("map memory");
    };
  };
  using conformance::ExpectError;
  ExpectError(ErrorCode::kResourceExhausted, {"map memory", "ulimit -n"}, failing_with(EMFILE));
  ExpectError(ErrorCode::kResourceExhausted, {"map memory", "ulimit -v"}, failing_with(ENOMEM));
  ExpectError(ErrorCode::kInternal, {"map memory"}, failing_with(EBADF));
}

}  // namespace
}  // namespace gradkv
