# run.py runs these. Other builds only list their sources, for the linter.
add_custom_target(fuzzers)
if(GRADKV_SANITIZE STREQUAL "address")
  set(guided -fsanitize=fuzzer-no-link)
  target_compile_options(gradkv PRIVATE
    -fsanitize-coverage-allowlist=${CMAKE_CURRENT_SOURCE_DIR}/checkpoint_only.txt)
endif()

add_library(fuzz_entry OBJECT EXCLUDE_FROM_ALL entry.cc text_mutator.cc)
target_link_libraries(fuzz_entry PRIVATE gradkv_warnings)

# Coverage is counted in the libraries given, and no others, since it slows them down.
function(add_fuzzer name)
  add_executable(${name}_fuzzer EXCLUDE_FROM_ALL ${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer PRIVATE fuzz_entry ${ARGN} gradkv_common gradkv_warnings)
  if(guided)
    foreach(library ${ARGN})
      target_compile_options(${library} PRIVATE ${guided})
    endforeach()
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
    add_dependencies(fuzzers ${name}_fuzzer)
  endif()
endfunction()

add_fuzzer(checkpoint gradkv)
add_fuzzer(model gradkv_plan)
target_link_libraries(model_fuzzer PRIVATE gradkv)
add_fuzzer(readings gradkv_diagnose gradkv_readers gradkv_report)
if(GRADKV_WITH_GRPC)
  add_fuzzer(wire gradkv_server gradkv_wire)
endif()
