// Assertions on values and on errors.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <source_location>
#include <string>
#include <vector>

#include "gradkv/error.h"
#include "model.h"

namespace gradkv::conformance {

// Both take NaN as equal to NaN. Near allows for fp32 arithmetic and one rounding to `dtype`.
testing::AssertionResult Same(const Values& actual, const Values& expected);
testing::AssertionResult Near(const Values& actual, const Values& expected,
                              DType dtype = DType::kFloat32);

// Expects `call` to throw `code`, with each of `phrases` in the message.
void ExpectError(ErrorCode code, const std::vector<std::string>& phrases,
                 const std::function<void()>& call,
                 std::source_location where = std::source_location::current());

}  // namespace gradkv::conformance
