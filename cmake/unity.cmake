# The demo, CI and the sanitizers compile each target as one unit, which is far quicker. These files
# use a private name that a neighbour uses too, so they are compiled alone.
function(compile_alone target)
  if(TARGET ${target})
    list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)
    set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target}
      PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
endfunction()

compile_alone(gradkv_common
  common/kernels/cpu/two_bit.cc common/core/hash.cc common/engine/bags.cc)
compile_alone(gradkv_cli client/cli/bench.cc)
compile_alone(gradkv_report client/diagnose/report/text.cc)
compile_alone(gradkv_server server/shards/served_key.cc)
compile_alone(conformance_test tests/conformance/sums_test.cc)

# The client has too many names for that, so each of its folders is a unit.
set_target_properties(gradkv PROPERTIES UNITY_BUILD_MODE GROUP)
get_target_property(sources gradkv SOURCES)
foreach(source ${sources})
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(client/${source} TARGET_DIRECTORY gradkv
    PROPERTIES UNITY_GROUP client_${group})
endforeach()

# With these apart, a build without CUDA finds the rest of gradkv_common in ccache.
file(GLOB sources RELATIVE ${PROJECT_SOURCE_DIR} common/device/cuda/*.cc common/trace/*nvtx.cc)
compile_alone(gradkv_common ${sources})

# GCC takes a source file that a unit includes for a header, where a private type is a mistake.
target_compile_options(gradkv_warnings INTERFACE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
