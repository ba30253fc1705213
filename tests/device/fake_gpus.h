#pragma once

#include <cstdlib>
#include <initializer_list>
#include <utility>

#include "common/device/device.h"
#include "tests/conformance/gpu_factories.h"
#include "tests/conformance/harness.h"
#include "tests/fake_nvidia/census.h"

namespace gradkv::conformance {

// For tests that steer or question the libraries of tests/fake_nvidia.
class FakeGpus : public testing::Test {
 protected:
  void SetUp() override {
    if (!CudaMayExist() || !fake::TakeCensus()) {
      GTEST_SKIP() << "it needs the build's tests/fake_nvidia on LD_LIBRARY_PATH";
    }
  }
};

inline fake::Census Census() { return fake::TakeCensus().value_or(fake::Census{}); }

using Variables = std::initializer_list<std::pair<const char*, const char*>>;

inline void InAChildWith(Variables variables, const std::function<void()>& body) {
  InAChild([&] {
    for (const auto& [name, value] : variables) setenv(name, value, 1);
    body();
  });
}

}  // namespace gradkv::conformance
