# The gradkv-server program.

find_package(CLI11 2.1 CONFIG)
find_package(prometheus-cpp CONFIG)
if(NOT CLI11_FOUND OR NOT prometheus-cpp_FOUND)
  message(FATAL_ERROR
    "gradkv needs CLI11 and prometheus-cpp. On Debian or Ubuntu, run deploy/install-deps.sh.")
endif()

find_library(GRPC_REFLECTION grpc++_reflection HINTS ${GRPC_LIBRARY_DIRS} REQUIRED)

add_executable(gradkv-server flags.cc main.cc metrics.cc)
target_compile_definitions(gradkv-server PRIVATE GRADKV_VERSION="${PROJECT_VERSION}")
target_link_libraries(gradkv-server PRIVATE
  gradkv_server gradkv_wire ${GRPC_REFLECTION} CLI11::CLI11 prometheus-cpp::pull gradkv_warnings)
