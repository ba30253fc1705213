#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cstdlib>
#include <functional>

namespace gradkv {

// Runs the same cases every time. Set RC_PARAMS, as in "seed=7 max_success=10000", for others.
inline void ExpectProperty(const std::function<void()>& property) {
  setenv("RC_PARAMS", "seed=1 max_success=200", /*replace=*/0);
  EXPECT_TRUE(rc::check([&] { property(); }));
}

// Any of [low, high], from the first case on.
template <typename T>
T Draw(T low, T high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<T>(low, high + 1));
}

}  // namespace gradkv
