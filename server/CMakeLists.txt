find_library(GRPC_REFLECTION grpc++_reflection HINTS ${GRPC_LIBRARY_DIRS} REQUIRED)

add_library(gradkv_server STATIC
  attempt.cc
  budget.cc
  connection.cc
  gathering.cc
  jobs.cc
  key_set.cc
  roster.cc
  rounding.cc
  served_key.cc
  served_rows.cc
  server.cc
  sockets.cc)
target_compile_definitions(gradkv_server PRIVATE GRADKV_VERSION="${PROJECT_VERSION}")
target_link_libraries(gradkv_server
  PUBLIC gradkv_wire PRIVATE gradkv_service ${GRPC_REFLECTION} gradkv_warnings)

include(program.cmake OPTIONAL)
