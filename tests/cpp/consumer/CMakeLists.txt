# A LibTorch program that takes complexnorm in with add_subdirectory.
cmake_minimum_required(VERSION 3.24)
project(consumer LANGUAGES CXX)

find_package(Torch REQUIRED)
add_subdirectory(../../.. complexnorm)

add_executable(example example.cpp)
target_compile_features(example PRIVATE cxx_std_20)
target_link_libraries(example PRIVATE complexnorm::cpu torch)
