add_executable(device_test
  choice_test.cc kernels_test.cc memory_test.cc nccl_test.cc fake_gpus_test.cc)
target_link_libraries(device_test PRIVATE conformance_harness test_bodies GTest::gmock_main)
add_test(NAME device COMMAND device_test --gtest_filter=-FakeGpus.*:*/cuda)
add_fake_gpu_test(device_cuda device_test FakeGpus.*:*/cuda)
