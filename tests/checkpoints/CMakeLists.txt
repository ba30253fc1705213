add_library(disk_shim MODULE disk_shim.cc)
target_link_libraries(disk_shim PRIVATE test_bodies ${CMAKE_DL_LIBS})
target_compile_options(disk_shim PRIVATE -U_FORTIFY_SOURCE)  # It would define `read` inline.
set_target_properties(disk_shim PROPERTIES CXX_VISIBILITY_PRESET default)
