#include "expect.h"

#include <cmath>
#include <string_view>

namespace gradkv::conformance {
namespace {

testing::AssertionResult Within(const Values& actual, const Values& expected,
                                const std::function<double(double)>& tolerance) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " elements, not " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double got = actual[i];
    const double want = expected[i];
    if (got == want || (std::isnan(got) && std::isnan(want))) continue;
    if (std::isfinite(want) && std::abs(got - want) <= tolerance(want)) continue;
    return testing::AssertionFailure()
           << "element " << i << " of " << actual.size() << " is " << got << ", not " << want;
  }
  return testing::AssertionSuccess();
}

}  // namespace

testing::AssertionResult Same(const Values& actual, const Values& expected) {
  return Within(actual, expected, [](double) { return 0.0; });
}

testing::AssertionResult Near(const Values& actual, const Values& expected, DType dtype) {
  return Within(actual, expected,
                [dtype](double x) { return (1e-5 * (1 + std::abs(x))) + (Spacing(x, dtype) / 2); });
}

void ExpectError(ErrorCode code, const std::vector<std::string>& phrases,
                 const std::function<void()>& call, std::source_location where) {
  const testing::ScopedTrace trace(where.file_name(), static_cast<int>(where.line()), "this call");
  try {
    call();
    ADD_FAILURE() << "did not throw " << ErrorCodeName(code);
  } catch (const Error& error) {
    const std::string_view message = error.what();
    EXPECT_EQ(ErrorCodeName(error.code()), ErrorCodeName(code)) << message;
    for (const std::string& phrase : phrases) {
      EXPECT_TRUE(message.find(phrase) != std::string_view::npos)
          << "no '" << phrase << "' in: " << message;
    }
  }
}

}  // namespace gradkv::conformance
