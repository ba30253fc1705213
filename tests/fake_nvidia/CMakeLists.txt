# Fakes of NVIDIA's libraries. Put this folder on LD_LIBRARY_PATH; machine.h lists the knobs.
add_library(fake_cuda SHARED driver.cc kernels.cc machine.cc)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_link_libraries(fake_cuda PUBLIC gradkv_common gradkv_cuda_headers PRIVATE gradkv_warnings)
add_custom_target(fake_nvidia DEPENDS fake_cuda)

if(GRADKV_WITH_NCCL)
  add_library(fake_nccl SHARED nccl.cc)
  set_target_properties(fake_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
  target_link_libraries(fake_nccl PRIVATE fake_cuda gradkv_warnings)
  add_dependencies(fake_nvidia fake_nccl)
endif()
