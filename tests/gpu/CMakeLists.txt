# `cmake --install BUILD --component gpu_check --prefix FOLDER` gathers all that check.py needs, so
# that the folder can be copied to a machine with a GPU and no compiler.
if(NOT TARGET _core)
  return()
endif()
set(component COMPONENT gpu_check EXCLUDE_FROM_ALL)

install(TARGETS conformance_test device_test RUNTIME_DEPENDENCY_SET libraries
  DESTINATION . ${component})
install(TARGETS _core RUNTIME_DEPENDENCY_SET libraries DESTINATION gradkv ${component})
install(DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/ ${PROJECT_SOURCE_DIR}/client/python/gradkv
  DESTINATION . ${component} FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)
install(FILES ../bench/shapes.py DESTINATION . ${component})  # For ResNet-50's sizes.

# The C and C++ runtimes stay the machine's own, which its driver and PyTorch were built for.
install(RUNTIME_DEPENDENCY_SET libraries DESTINATION lib ${component}
  PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
