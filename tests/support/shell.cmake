include_guard()

# gradsync_shell_test(NAME [LABELS label...] [ENVIRONMENT K=V...]) runs test_NAME.sh as the test FOLDER.NAME,
# with SOURCE_DIR and BUILD_DIR set.
function(gradsync_shell_test name)
  cmake_parse_arguments(ARG "" "" "LABELS;ENVIRONMENT" ${ARGN})
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  add_test(NAME ${folder}.${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.sh)
  set(environment SOURCE_DIR=${PROJECT_SOURCE_DIR} BUILD_DIR=${PROJECT_BINARY_DIR} ${ARG_ENVIRONMENT})
  set_tests_properties(${folder}.${name} PROPERTIES LABELS "${ARG_LABELS}" TIMEOUT 600 SKIP_RETURN_CODE 77
                       ENVIRONMENT "${environment}")
endfunction()
