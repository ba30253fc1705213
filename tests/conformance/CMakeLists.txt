# The plain model and its assertions, which the unit tests share.
add_library(conformance_model STATIC expect.cc model.cc)
target_link_libraries(conformance_model PUBLIC gradkv_common GTest::gtest PRIVATE gradkv_warnings)

add_library(conformance_harness STATIC gpu_factories.cc harness.cc)
target_link_libraries(conformance_harness
  PUBLIC conformance_model gradkv::gradkv ${CMAKE_DL_LIBS} PRIVATE gradkv_warnings)

add_executable(conformance_test
  factories.cc checkpoints_test.cc collectives_test.cc failures_test.cc freezes_test.cc
  gpus_test.cc memory_test.cc optimizers_test.cc refusals_test.cc registry_test.cc rounds_test.cc
  rows_test.cc sequences_test.cc shared_test.cc stages_test.cc streams_test.cc sums_test.cc)
target_link_libraries(conformance_test PRIVATE conformance_harness test_bodies GTest::gmock_main)
if(GRADKV_WITH_GRPC)
  target_sources(conformance_test PRIVATE server_factories.cc server_process.cc)
  set_property(SOURCE freezes_test.cc server_process.cc PROPERTY
    COMPILE_DEFINITIONS GRADKV_SERVER_PROGRAM="$<TARGET_FILE:gradkv-server>")
  target_link_libraries(conformance_test PRIVATE gradkv_wire)
  add_dependencies(conformance_test gradkv-server)
else()
  target_sources(conformance_test PRIVATE no_server_factories.cc)
endif()

# In parts, for ctest -j. The last takes whatever the others do not name.
set(named *_cuda_*:*/distributed_gpu_*:*/device_emu_8x1*:*/device_emu_2x8*)
set(parts device_emu_1x* device_emu_2x1* device_emu_3x* offload_emu*)

# These factories differ from another only in size, or in how they reduce. They take the tests
# that this bears on, and `make soak` gives them the rest.
function(sample variable)
  set(filter)
  foreach(factory ${ARGN})
    foreach(test *ARandomSequence* *Reduce* *Average* *Stages* *EdgeLength* Backends/Buckets.*)
      list(APPEND filter ${test}/${factory})
    endforeach()
  endforeach()
  list(JOIN filter : filter)
  set(${variable} ${filter} PARENT_SCOPE)
endfunction()

sample(large device_emu_8x1* device_emu_2x8*)
if(GRADKV_WITH_GRPC)
  list(APPEND parts distributed_1x* distributed_2x* hosted_* distributed_one_host* device_hosts_emu*)
  string(APPEND named :*/distributed_3x*:*/distributed_two_hosts*)
  sample(large device_emu_8x1* device_emu_2x8* distributed_3x* distributed_two_hosts*)
  sample(ring distributed_gpu_ring*)
  add_fake_gpu_test(conformance_distributed_gpu conformance_test */distributed_gpu_2x1*:${ring})
endif()
add_test(NAME conformance_large COMMAND conformance_test --gtest_brief=1 --gtest_filter=${large})
foreach(part ${parts})
  string(REPLACE "*" "" name ${part})
  add_test(NAME conformance_${name} COMMAND conformance_test --gtest_brief=1
    --gtest_filter=*/${part}-*AFullQueue*/device_hosts*)  # Four ranks spin through 4,096 rounds.
  string(APPEND named :*/${part})
endforeach()
sample(one_gpu device_cuda_2x1_one_gpu device_hosts_cuda*)
add_fake_gpu_test(conformance_device_cuda conformance_test
  */device_cuda_1x*:*/device_cuda_2x1:${one_gpu})
add_fake_gpu_test(conformance_offload_cuda conformance_test */offload_cuda_*)
add_fake_gpu_test(conformance_local_cuda conformance_test */local_cuda_*)
add_test(NAME conformance COMMAND conformance_test --gtest_brief=1 --gtest_filter=-${named})

# The suite can fail: with this fault in the fake libraries, that test must, for that reason.
function(add_proof name fault test reason)
  add_fake_gpu_test(proof_${name} conformance_test Backends/${test} ${fault})
  if(TEST proof_${name})
    set_tests_properties(proof_${name} PROPERTIES
      PASS_REGULAR_EXPRESSION "${reason}.*FAILED  . Backends/${test}")
  endif()
endfunction()
add_proof(device_waits_for_gradients FAKE_NVIDIA_IGNORE_WAITS=1
  CudaTensors.ARoundWaitsForGradientsThatAreStillBeingMade/device_cuda_1x2 "element 0 of")
add_proof(device_waits_for_readers FAKE_NVIDIA_IGNORE_WAITS=1
  CudaTensors.AnOutIsNotWrittenWhileItIsStillBeingRead/device_cuda_1x2 "element 0 of")
add_proof(local_waits_for_gradients FAKE_NVIDIA_IGNORE_WAITS=1
  CudaTensors.ARoundWaitsForGradientsThatAreStillBeingMade/local_cuda_1x2 "element 0 of")
foreach(type device offload)
  add_proof(${type}_orders_stages FAKE_NVIDIA_IGNORE_WAITS=1
    CudaTensors.StepsInStagesNeedNoWaitOnTheHost/${type}_cuda_2x1 "element [0-9]+ of")
endforeach()
if(GRADKV_WITH_GRPC)
  add_proof(distributed_orders_stages FAKE_NVIDIA_IGNORE_WAITS=1
    CudaTensors.StepsInStagesNeedNoWaitOnTheHost/distributed_gpu_ring_2x1_on_2 "element [0-9]+ of")
endif()
add_proof(collectives_keep_their_order FAKE_NVIDIA_SWAP_RANK=1
  Conformance.PushPullWorksInPlace/device_cuda_2x1 "NCCL would hang")
add_proof(a_required_gpu_is_not_skipped FAKE_NVIDIA_GPUS=0
  Conformance.PushPullWorksInPlace/device_cuda_1x1 "sees no GPU")
