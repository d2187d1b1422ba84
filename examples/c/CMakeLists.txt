cmake_minimum_required(VERSION 3.16)
project(matte LANGUAGES C CXX)

add_subdirectory(../../mattekd/inference/bits/runtime mattekd)
add_executable(matte matte.c)
target_link_libraries(matte PRIVATE mattekd)
