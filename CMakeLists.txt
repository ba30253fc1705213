cmake_minimum_required(VERSION 3.22)
project(gradkv VERSION 0.1.0 LANGUAGES CXX)

option(GRADKV_BUILD_TESTS "Build the tests, benchmarks and examples" ${PROJECT_IS_TOP_LEVEL})
option(GRADKV_BUILD_PYTHON "Build the Python extension" OFF)
option(GRADKV_WITH_GRPC "Build the server and the distributed backend" ON)
option(GRADKV_WERROR "Treat warnings as errors" OFF)
set(GRADKV_SANITIZE "" CACHE STRING "address (with undefined behaviour), thread, or nothing")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)  # PyTorch brings its own fmt into the same process.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
find_package(spdlog CONFIG)
find_package(hwy 1.0 CONFIG)
find_package(nlohmann_json 3.11 CONFIG)
if(NOT spdlog_FOUND OR NOT hwy_FOUND OR NOT nlohmann_json_FOUND)
  message(FATAL_ERROR "gradkv needs spdlog, nlohmann-json and Highway 1.0 or newer. On Debian or "
    "Ubuntu, run deploy/install-deps.sh.")
endif()

if(GRADKV_SANITIZE)
  include(tests/sanitize/flags.cmake)
endif()

add_library(gradkv_warnings INTERFACE)
target_compile_options(gradkv_warnings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra $<$<BOOL:${GRADKV_WERROR}>:-Werror>>)

# AVX-512, AVX2, NEON and portable. The SSE targets convert fp16 inexactly, and SVE's vectors
# have no operators for the shared rules to use.
add_library(gradkv_highway INTERFACE)
target_link_libraries(gradkv_highway INTERFACE hwy::hwy)
target_compile_definitions(gradkv_highway INTERFACE
  HWY_COMPILE_ALL_ATTAINABLE
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))")

add_subdirectory(common)
if(GRADKV_WITH_GRPC)
  add_subdirectory(proto)
  add_subdirectory(server)
endif()
add_subdirectory(client)
include(cmake/install.cmake)
if(GRADKV_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(CMAKE_UNITY_BUILD)
  include(cmake/unity.cmake)
endif()
