add_library(gradkv_common STATIC
  core/affinity.cc
  core/bytes.cc
  core/cgroup.cc
  core/error.cc
  core/file_descriptor.cc
  core/hash.cc
  core/host_id.cc
  core/log.cc
  core/tensor.cc
  core/text.cc
  core/thread.cc
  core/thread_pool.cc
  core/wait_timer.cc
  device/emulated/meter.cc
  device/emulated/platform.cc
  device/emulated/ring.cc
  device/emulated/stream.cc
  device/emulated/timeline.cc
  device/launcher.cc
  device/stream_pool.cc
  engine/bags.cc
  engine/buckets.cc
  engine/footprint.cc
  engine/initializer.cc
  engine/partition.cc
  engine/round.cc
  engine/row_wise.cc
  engine/rows.cc
  engine/shard.cc
  engine/stored_array.cc
  engine/waits.cc
  kernels/cpu/batch.cc
  kernels/cpu/fused_pass.cc
  kernels/cpu/two_bit.cc
  memory/free_list.cc
  memory/host_memory.cc
  memory/pool.cc
  memory/report.cc
  memory/slabs.cc
  memory/usage_file.cc
  optim/optimizer.cc
  trace/event.cc
  trace/recorder.cc
  trace/trace.cc
  trace/trace_file.cc)
target_include_directories(gradkv_common PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(gradkv_common
  PUBLIC spdlog::spdlog Threads::Threads
  PRIVATE gradkv_highway $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> gradkv_warnings)

# No fused multiply-add, so that every instruction set gives the same bits.
set_source_files_properties(
  kernels/cpu/fused_pass.cc device/emulated/stream.cc engine/initializer.cc
  engine/row_wise.cc PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno")

include(device/cuda/cuda.cmake)
