add_library(gradkv_live STATIC live.cc nvml.cc recorder.cc stores.cc)
target_link_libraries(gradkv_live
  PUBLIC gradkv_diagnose
  PRIVATE ${CMAKE_DL_LIBS} gradkv_warnings)
