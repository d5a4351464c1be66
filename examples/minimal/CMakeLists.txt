# A whole project that uses an installed gradsync. Copy this folder to start your own.
cmake_minimum_required(VERSION 3.21)
project(minimal C)

if(NOT TARGET gradsync::gradsync)
  find_package(gradsync 0.1 REQUIRED)
endif()

add_executable(minimal main.c)
target_link_libraries(minimal PRIVATE gradsync::gradsync)
