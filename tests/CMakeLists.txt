find_package(PkgConfig REQUIRED)
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# The whole library with its internal symbols, and the helpers that tests share.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(gradsync_testing STATIC ${support_sources})
target_include_directories(gradsync_testing PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(gradsync_testing PUBLIC SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(gradsync_testing PUBLIC gradsync_objects PkgConfig::CMOCKA)

# gradsync_test(NAME [SOURCES more.c...] [LABELS label...] [TIMEOUT seconds] [ENVIRONMENT K=V...])
# builds test_NAME.c into the test FOLDER.NAME. Exit status 77 counts as skipped. Labels:
#   threads       also runs under ThreadSanitizer
#   release-only  does not run under any sanitizer
#   gpu           needs a GPU
function(gradsync_test name)
  cmake_parse_arguments(ARG "" "TIMEOUT" "SOURCES;LABELS;ENVIRONMENT" ${ARGN})
  if((GRADSYNC_SANITIZE AND "release-only" IN_LIST ARG_LABELS)
     OR (GRADSYNC_SANITIZE STREQUAL "thread" AND NOT "threads" IN_LIST ARG_LABELS))
    set(unbuilt EXCLUDE_FROM_ALL)
  endif()
  if(NOT ARG_TIMEOUT)
    set(ARG_TIMEOUT 300)
  endif()
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  add_executable(test_${folder}_${name} ${unbuilt} test_${name}.c ${ARG_SOURCES})
  target_link_libraries(test_${folder}_${name} PRIVATE gradsync_testing)
  add_test(NAME ${folder}.${name} COMMAND test_${folder}_${name})
  set_tests_properties(${folder}.${name} PROPERTIES LABELS "${ARG_LABELS}" TIMEOUT ${ARG_TIMEOUT}
                                                    ENVIRONMENT "${ARG_ENVIRONMENT}" SKIP_RETURN_CODE 77)
endfunction()

# For a test that includes support/shortages.h.
function(gradsync_ration_allocations target)
  target_link_options(${target} PRIVATE
                      LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=reallocarray,--wrap=aligned_alloc)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
