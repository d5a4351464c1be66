cmake_minimum_required(VERSION 3.21)
project(gradsync VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Keeps gradients in step across processes, hosts and GPUs")

option(GRADSYNC_BUILD_TESTS "Build the tests (needs cmocka)" OFF)
option(GRADSYNC_BUILD_EXAMPLES "Build the examples (needs OpenBLAS and zlib)" OFF)
option(GRADSYNC_BUILD_BENCH "Build the benchmarks" OFF)
option(GRADSYNC_WERROR "Treat warnings as errors" OFF)
set(GRADSYNC_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/flags.cmake)
include(cmake/library.cmake)

foreach(layer base os kernels net memory bootstrap membership transport collective group device coordinator
              exchange compress reducer optimizer)
  add_subdirectory(src/${layer})
endforeach()
add_subdirectory(cli)
include(cmake/install.cmake)

if(GRADSYNC_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(GRADSYNC_BUILD_BENCH)
  add_subdirectory(bench)
endif()
if(GRADSYNC_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(SKBUILD)
  add_subdirectory(python)
endif()
