# Someone else's project. The test gives it the example as main.cc.
cmake_minimum_required(VERSION 3.22)
project(outside CXX)

find_package(gradkv 0.1 REQUIRED)
add_executable(outside main.cc headers.cc)
target_link_libraries(outside PRIVATE gradkv::gradkv)
