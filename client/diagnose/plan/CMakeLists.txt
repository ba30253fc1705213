find_package(nlohmann_json 3.11 CONFIG REQUIRED)

add_library(gradkv_plan STATIC
  advice.cc model.cc model_file.cc mxnet_params.cc plan.cc safetensors.cc spelling.cc)
target_link_libraries(gradkv_plan
  PUBLIC gradkv_diagnose
  PRIVATE gradkv nlohmann_json::nlohmann_json gradkv_warnings)
