# `cmake --install BUILD --component gpu_check --prefix FOLDER` gathers all that check.py needs, so
# that the folder can be copied to a machine with a GPU and no compiler.
if(NOT TARGET _core)
  return()
endif()
set(component COMPONENT gpu_check EXCLUDE_FROM_ALL)

set(tests conformance_test device_test unit_test)
set(programs gradkv_cli)
if(GRADKV_WITH_GRPC)
  list(APPEND programs gradkv-server)
endif()
add_custom_target(gpu_check DEPENDS _core ${tests} ${programs})

install(TARGETS ${tests} RUNTIME_DEPENDENCY_SET libraries DESTINATION . ${component})
install(TARGETS ${programs} RUNTIME_DEPENDENCY_SET libraries DESTINATION bin ${component})
install(TARGETS _core RUNTIME_DEPENDENCY_SET libraries DESTINATION gradkv ${component})
install(DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/ ${PROJECT_SOURCE_DIR}/client/python/gradkv
  DESTINATION . ${component} FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)
install(DIRECTORY ../support ../python/recipes
  DESTINATION . ${component} FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)
install(FILES ../python/test_torch_recipes.py DESTINATION . ${component})

# The C and C++ runtimes stay the machine's own, which its driver and PyTorch were built for.
install(RUNTIME_DEPENDENCY_SET libraries DESTINATION lib ${component}
  PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
