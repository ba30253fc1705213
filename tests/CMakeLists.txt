find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)

# Optimizing test bodies any further takes longer than it saves.
add_library(test_bodies INTERFACE)
target_compile_options(test_bodies INTERFACE $<$<CONFIG:Release>:-Og> $<$<CONFIG:Sanitized>:-O0>)
target_link_libraries(test_bodies INTERFACE gradkv_warnings)

if(TARGET gradkv_cuda_headers)
  add_subdirectory(fake_nvidia)
endif()

# Runs some of a program's tests against tests/fake_nvidia, with any further VARIABLE=value.
function(add_fake_gpu_test name program filter)
  if(NOT TARGET fake_nccl)
    return()
  endif()
  add_dependencies(${program} fake_nvidia)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E env --unset=CUDA_VISIBLE_DEVICES
    --unset=GRADKV_NCCL LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fake_nccl> GRADKV_REQUIRE_GPU=1 ${ARGN}
    $<TARGET_FILE:${program}> --gtest_brief=1 --gtest_filter=${filter})
endfunction()

add_subdirectory(checkpoints)
add_subdirectory(conformance)
add_subdirectory(device)
add_subdirectory(fake_nvml)
add_subdirectory(fuzz)
add_subdirectory(unit)
add_subdirectory(gpu)  # It gathers the others' programs.

add_test(NAME example COMMAND linear_regression)
set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION "^y = 2x \\+ 1\n")

# Who trains and who runs out of memory, that the loss falls, and that the placements agree.
set(trains " [^\n]* 2\\.[0-9]+ -> 0\\.[0-9]+\n")
set(fails " +out of memory\n")
string(JOIN "" outcome "emulated.*"
  "whole-key +2${trains}whole-key +4${trains}whole-key +5${fails}whole-key +8${fails}"
  "device +4${trains}device +8${trains}device +16${trains}"
  ".*differ by at most [0-9.]+e-0[5-9]")
add_test(NAME heavy_gpu COMMAND heavy_gpu)
set_tests_properties(heavy_gpu PROPERTIES PASS_REGULAR_EXPRESSION "${outcome}")

# The benchmark's floor: what a plain loop does with this machine's best instructions.
if(NOT CMAKE_CROSSCOMPILING)
  add_library(bare_loop MODULE bench/bare_loop.cc)
  target_compile_options(bare_loop PRIVATE -O3 -march=native -fno-math-errno)
  target_link_libraries(bare_loop PRIVATE gradkv_warnings)
  set_target_properties(bare_loop PROPERTIES CXX_VISIBILITY_PRESET default)
endif()
