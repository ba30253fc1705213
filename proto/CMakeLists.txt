# Debian ships no CMake package for protobuf, and gRPC's names files that it leaves out.
find_package(PkgConfig)
if(PkgConfig_FOUND)
  pkg_check_modules(GRPC IMPORTED_TARGET GLOBAL grpc++ protobuf libcrypto)
endif()
find_program(PROTOC protoc)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin)
if(NOT GRPC_FOUND OR GRPC_grpc++_VERSION VERSION_LESS 1.51 OR NOT PROTOC OR NOT GRPC_CPP_PLUGIN)
  message(FATAL_ERROR
    "gradkv needs gRPC 1.51 or newer, with protoc and OpenSSL. On Debian or Ubuntu, run "
    "deploy/install-deps.sh. -DGRADKV_WITH_GRPC=OFF builds all but the server and its backend.")
endif()

set(stem ${CMAKE_CURRENT_BINARY_DIR}/gradkv/v1/store)
add_custom_command(
  OUTPUT ${stem}.pb.h ${stem}.pb.cc ${stem}.grpc.pb.h ${stem}.grpc.pb.cc
  COMMAND ${PROTOC} -I${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. --grpc_out=.
    --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} gradkv/v1/store.proto
  DEPENDS gradkv/v1/store.proto)
set(peers ${CMAKE_CURRENT_BINARY_DIR}/gradkv/v1/peers)
add_custom_command(
  OUTPUT ${peers}.pb.h ${peers}.pb.cc
  COMMAND ${PROTOC} -I${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. gradkv/v1/peers.proto
  DEPENDS gradkv/v1/peers.proto gradkv/v1/store.proto)
set_source_files_properties(${peers}.pb.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(gradkv_wire STATIC
  access.cc compression.cc convert.cc frame.cc token.cc transport.cc ${stem}.pb.cc ${peers}.pb.cc)
target_include_directories(gradkv_wire SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(gradkv_wire
  PUBLIC gradkv_common $<BUILD_INTERFACE:PkgConfig::GRPC>
    $<INSTALL_INTERFACE:PkgConfig::GRADKV_GRPC>
  PRIVATE gradkv_warnings)
if(GRPC_grpc++_VERSION VERSION_LESS 1.65)
  target_compile_definitions(gradkv_wire PRIVATE GRADKV_GRPC_HAS_OWN_LOG)
endif()
target_link_options(gradkv_wire INTERFACE LINKER:--as-needed)

# The typed service, which only the server needs.
add_library(gradkv_service STATIC ${stem}.grpc.pb.cc)
target_link_libraries(gradkv_service PUBLIC gradkv_wire)
