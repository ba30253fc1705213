# Adds CUDA to gradkv_common, or the files that say it is absent. Nothing of NVIDIA's is linked: the kernels are
# embedded as a fat binary, and the driver and NCCL are opened at run time.
set(GRADKV_WITH_CUDA AUTO CACHE STRING "ON, OFF, or AUTO to use nvcc where there is one")
option(GRADKV_WITH_NCCL "With CUDA, let the device backend take several GPUs" ON)
set(GRADKV_CUDA_ARCHITECTURES 75 80 86 89 90 100 120 CACHE STRING "Compute capabilities")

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
set(architectures)
set(targets)
foreach(architecture IN LISTS GRADKV_CUDA_ARCHITECTURES)
  if(known MATCHES "sm_${architecture}\n")
    list(APPEND architectures ${architecture})
    list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
  endif()
endforeach()
if(NOT architectures)
  message(FATAL_ERROR "nvcc knows none of GRADKV_CUDA_ARCHITECTURES. It has:\n${known}")
endif()
list(SORT architectures COMPARE NATURAL)
list(GET architectures 0 oldest)
list(JOIN architectures ", " built)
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

# NVIDIA's headers, for the test libraries too. pip puts nccl.h beside PyTorch.
add_library(gradkv_cuda_headers INTERFACE)
target_include_directories(gradkv_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
if(Python_EXECUTABLE)  # An isolated build does not name the environment's packages.
  cmake_path(GET Python_EXECUTABLE PARENT_PATH python_bin)
  file(GLOB python_packages ${python_bin}/../lib/python3*/*-packages
    ${python_bin}/../local/lib/python3*/*-packages $ENV{HOME}/.local/lib/python3*/site-packages)
endif()
find_path(GRADKV_NCCL_INCLUDE_DIR nccl.h
  HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CMAKE_PREFIX_PATH} ${python_packages}
  PATH_SUFFIXES nvidia/nccl/include)

target_sources(gradkv_common PRIVATE ${here}/driver.cc ${here}/gpu.cc ${here}/platform.cc)
target_link_libraries(gradkv_common PRIVATE $<BUILD_INTERFACE:gradkv_cuda_headers> ${CMAKE_DL_LIBS})
find_file(GRADKV_NVTX_HEADER nvtx3/nvToolsExt.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(GRADKV_NVTX_HEADER)
  target_sources(gradkv_common PRIVATE trace/nvtx.cc)
else()
  message(WARNING "gradkv: no nvtx3/nvToolsExt.h, so traces will have no NVTX ranges")
  target_sources(gradkv_common PRIVATE trace/no_nvtx.cc)
endif()
if(NOT GRADKV_WITH_NCCL)
  target_sources(gradkv_common PRIVATE ${here}/no_nccl.cc)
elseif(GRADKV_NCCL_INCLUDE_DIR)
  target_include_directories(gradkv_cuda_headers SYSTEM INTERFACE ${GRADKV_NCCL_INCLUDE_DIR})
  target_sources(gradkv_common PRIVATE ${here}/nccl.cc)
else()
  message(FATAL_ERROR "gradkv found CUDA but no nccl.h, which several GPUs need. Install PyTorch "
    "or libnccl-dev first, or name the header's folder in GRADKV_NCCL_INCLUDE_DIR. For one GPU "
    "only, set GRADKV_WITH_NCCL=OFF (with pip: -Ccmake.define.GRADKV_WITH_NCCL=OFF).")
endif()
