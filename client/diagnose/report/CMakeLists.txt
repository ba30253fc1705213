file(READ page.css css)
file(CONFIGURE OUTPUT page_css.inc CONTENT "R\"css(@css@)css\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.css)

add_library(gradkv_report STATIC content.cc html.cc json.cc plots.cc text.cc)
target_include_directories(gradkv_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(gradkv_report
  PUBLIC gradkv_diagnose PRIVATE nlohmann_json::nlohmann_json gradkv_warnings)
