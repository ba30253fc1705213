# Fakes of NVIDIA's libraries. Put this folder on LD_LIBRARY_PATH; machine.h lists the knobs.
add_library(fake_cuda SHARED driver.cc kernels.cc machine.cc)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_link_libraries(fake_cuda PUBLIC gradkv_common gradkv_cuda_headers PRIVATE gradkv_warnings)
add_custom_target(fake_nvidia DEPENDS fake_cuda)

# It has NVIDIA's own header, which checks gradkv's declarations. pip puts that beside PyTorch.
find_path(GRADKV_NCCL_INCLUDE_DIR nccl.h
  HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CMAKE_PREFIX_PATH} PATH_SUFFIXES nvidia/nccl/include)
if(NOT GRADKV_NCCL_INCLUDE_DIR)
  message(WARNING "gradkv: no nccl.h, so the tests of several fake GPUs will fail. Install "
    "libnccl-dev, or name the header's folder in GRADKV_NCCL_INCLUDE_DIR.")
  return()
endif()
add_library(fake_nccl SHARED nccl.cc)
set_target_properties(fake_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
target_include_directories(fake_nccl SYSTEM PRIVATE ${GRADKV_NCCL_INCLUDE_DIR})
target_link_libraries(fake_nccl PRIVATE fake_cuda gradkv_warnings)
add_dependencies(fake_nvidia fake_nccl)
