add_executable(unit_test
  batch_test.cc buckets_test.cc bytes_test.cc emulation_test.cc error_test.cc free_list_test.cc
  fused_pass_test.cc half_test.cc host_memory_test.cc partition_test.cc pool_test.cc report_test.cc
  slabs_test.cc small_vector_test.cc stream_pool_test.cc thread_pool_test.cc two_bit_test.cc
  dispatcher_test.cc round_test.cc waits_test.cc)
target_link_libraries(unit_test PRIVATE
  conformance_model gradkv::gradkv gradkv_highway test_bodies GTest::gmock_main rapidcheck)
if(GRADKV_WITH_GRPC)
  target_sources(unit_test PRIVATE frame_test.cc)
  target_link_libraries(unit_test PRIVATE gradkv_wire)
endif()
add_test(NAME unit COMMAND unit_test)
