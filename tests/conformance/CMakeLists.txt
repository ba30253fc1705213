# The plain model and its assertions, which the unit tests share.
add_library(conformance_model STATIC expect.cc model.cc)
target_link_libraries(conformance_model PUBLIC gradkv_common GTest::gtest PRIVATE gradkv_warnings)

add_executable(conformance_test
  # The harness.
  factories.cc harness.cc
  # The promises.
  collectives_test.cc failures_test.cc memory_test.cc optimizers_test.cc refusals_test.cc
  registry_test.cc rounds_test.cc sums_test.cc)
target_link_libraries(conformance_test
  PRIVATE conformance_model gradkv::gradkv gradkv_warnings GTest::gmock_main)
add_test(NAME conformance COMMAND conformance_test)
