add_library(gradkv_server STATIC
  attempt.cc
  connection.cc
  coordinator/all_gather.cc
  coordinator/membership.cc
  jobs.cc
  server.cc
  shards/budget.cc
  shards/key_set.cc
  shards/rounding.cc
  shards/scale.cc
  shards/served_key.cc
  shards/served_key_commits.cc
  shards/served_rows.cc
  sockets.cc)
target_compile_definitions(gradkv_server PRIVATE GRADKV_VERSION="${PROJECT_VERSION}")
target_link_libraries(gradkv_server
  PUBLIC gradkv_wire PRIVATE gradkv_service gradkv_warnings)

include(program.cmake OPTIONAL)
