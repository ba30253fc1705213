find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)

add_subdirectory(conformance)
add_subdirectory(unit)

add_test(NAME example COMMAND linear_regression)
set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION "^y = 2x \\+ 1\n")

# The benchmark's floor: what a plain loop does with this machine's best instructions.
if(NOT CMAKE_CROSSCOMPILING)
  add_library(bare_loop MODULE bench/bare_loop.cc)
  target_compile_options(bare_loop PRIVATE -O3 -march=native -fno-math-errno)
  target_link_libraries(bare_loop PRIVATE gradkv_warnings)
  set_target_properties(bare_loop PROPERTIES CXX_VISIBILITY_PRESET default)
endif()
