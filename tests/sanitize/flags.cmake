# What GRADKV_SANITIZE does to every target. CMakePresets.json has the builds that use it.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "GRADKV_SANITIZE needs Clang. Run `make sanitize`, or use a preset.")
elseif(GRADKV_SANITIZE STREQUAL "address")
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(-fsanitize-ignorelist=${CMAKE_CURRENT_LIST_DIR}/ignored.txt)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)  # An index past a span's end, inside its buffer.
elseif(GRADKV_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
else()
  message(FATAL_ERROR "GRADKV_SANITIZE is \"${GRADKV_SANITIZE}\". Give address, thread or nothing.")
endif()
add_compile_options(${sanitizers} -g1 -fno-omit-frame-pointer)
add_link_options(${sanitizers})

# libstdc++ 12 uses what it has itself deprecated.
add_compile_options(-Wno-deprecated-declarations)
