# Adds CUDA to gradkv_common, or the files that say it is absent. Nothing of NVIDIA's is linked: the kernels are
# embedded as a fat binary, and the driver and NCCL are opened at run time.
set(GRADKV_WITH_CUDA AUTO CACHE STRING "ON, OFF, or AUTO to use nvcc where there is one")
set(GRADKV_CUDA_ARCHITECTURES 75 80 86 89 90 100 120 CACHE STRING
  "Compute capabilities, or native for those of this machine's GPUs")

if(GRADKV_WITH_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 12.1 QUIET)
elseif(GRADKV_WITH_CUDA)
  find_package(CUDAToolkit 12.1 REQUIRED)
endif()

set(here ${CMAKE_CURRENT_LIST_DIR})
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "gradkv: building without CUDA")
  target_sources(gradkv_common PRIVATE ${here}/no_cuda.cc trace/no_nvtx.cc)
  return()
endif()

# Machine code for each architecture that this nvcc knows, and PTX of the oldest for all others.
execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
set(wanted ${GRADKV_CUDA_ARCHITECTURES})
if(wanted STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE listed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" wanted "${listed}")
  list(TRANSFORM wanted REPLACE "\\." "")
  list(REMOVE_DUPLICATES wanted)
endif()
set(architectures)
set(targets)
foreach(architecture IN LISTS wanted)
  if(known MATCHES "sm_${architecture}\n")
    list(APPEND architectures ${architecture})
    list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
  endif()
endforeach()
if(architectures)
  list(SORT architectures COMPARE NATURAL)
  list(GET architectures 0 oldest)
  list(JOIN architectures ", " built)
elseif(GRADKV_CUDA_ARCHITECTURES STREQUAL "native")
  set(oldest 75)
  set(built "75 and up, as PTX")
else()
  message(FATAL_ERROR "nvcc knows none of GRADKV_CUDA_ARCHITECTURES. It has:\n${known}")
endif()
message(STATUS "gradkv: building with CUDA ${CUDAToolkit_VERSION} for ${built}")

if(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()

# No fused multiply-add, so that the GPU gives the CPU's bits.
set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
add_custom_command(OUTPUT ${fatbin}
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -std=c++20 -O3 -fmad=false -lineinfo
    -ccbin ${CMAKE_CUDA_HOST_COMPILER}
    ${targets} -gencode=arch=compute_${oldest},code=compute_${oldest}
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
    "$<$<BOOL:${GRADKV_WERROR}>:-Werror=all-warnings>"
    -I${PROJECT_SOURCE_DIR} -I${CMAKE_CURRENT_SOURCE_DIR}/include -MD -MF ${fatbin}.d
    -o ${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/kernels/cuda/kernels.cu
  DEPENDS kernels/cuda/kernels.cu
  DEPFILE ${fatbin}.d
  COMMAND_EXPAND_LISTS VERBATIM)
set_source_files_properties(${here}/gpu.cc PROPERTIES
  OBJECT_DEPENDS ${fatbin}
  COMPILE_DEFINITIONS "GRADKV_FATBIN=\"${fatbin}\";GRADKV_CUDA_ARCHITECTURES=\"${built}\"")

# NVIDIA's headers, for the test libraries too.
add_library(gradkv_cuda_headers INTERFACE)
target_include_directories(gradkv_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_sources(gradkv_common PRIVATE
  ${here}/driver.cc ${here}/gpu.cc ${here}/nccl.cc ${here}/platform.cc)
target_link_libraries(gradkv_common PRIVATE $<BUILD_INTERFACE:gradkv_cuda_headers> ${CMAKE_DL_LIBS})
find_file(GRADKV_NVTX_HEADER nvtx3/nvToolsExt.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(GRADKV_NVTX_HEADER)
  target_sources(gradkv_common PRIVATE trace/nvtx.cc)
else()
  message(WARNING "gradkv: no nvtx3/nvToolsExt.h, so traces will have no NVTX ranges")
  target_sources(gradkv_common PRIVATE trace/no_nvtx.cc)
endif()
