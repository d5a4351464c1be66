# Run at install time. Copies the libraries that `program` links, which are also those of libgradsync.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${program} RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|util|gcc_s)\\.")
foreach(library ${libraries})
  cmake_path(GET library FILENAME name)
  string(REGEX REPLACE "\\.so.*" "" project ${name})
  if(NOT EXISTS ${CMAKE_CURRENT_LIST_DIR}/licenses/${project}.txt)
    message(FATAL_ERROR "The wheel would hold ${name}: add its licence as python/licenses/${project}.txt")
  endif()
  file(REAL_PATH ${library} real)
  file(INSTALL ${real} DESTINATION ${CMAKE_INSTALL_PREFIX}/gradsync/lib RENAME ${name})
endforeach()
