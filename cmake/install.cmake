# What `cmake --install` and pip install.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(programs gradkv_cli)
set(libraries gradkv gradkv_common gradkv_highway gradkv_warnings)
if(GRADKV_WITH_GRPC)
  list(APPEND programs gradkv-server)
  list(APPEND libraries gradkv_server gradkv_service gradkv_wire)
endif()

# pip asks for this component by name.
if(SKBUILD)
  install(TARGETS _core DESTINATION gradkv COMPONENT python EXCLUDE_FROM_ALL)
  install(TARGETS ${programs} DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python EXCLUDE_FROM_ALL)
endif()

install(TARGETS ${programs})
install(TARGETS ${libraries} EXPORT gradkv INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY client/include/gradkv common/include/gradkv TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/gradkv)
install(EXPORT gradkv NAMESPACE gradkv:: FILE gradkv-targets.cmake DESTINATION ${package})
configure_file(cmake/gradkv-config.cmake.in gradkv-config.cmake @ONLY)
write_basic_package_version_file(gradkv-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES
  ${PROJECT_BINARY_DIR}/gradkv-config.cmake ${PROJECT_BINARY_DIR}/gradkv-config-version.cmake
  DESTINATION ${package})
