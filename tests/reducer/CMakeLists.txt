add_library(reducer_model STATIC EXCLUDE_FROM_ALL model.c)
target_link_libraries(reducer_model PUBLIC gradsync_testing)

function(gradsync_reducer_test name)
  gradsync_test(${name} ${ARGN})
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  target_link_libraries(test_${folder}_${name} PRIVATE reducer_model)
endfunction()

gradsync_reducer_test(strategies)
gradsync_reducer_test(overlap LABELS threads)
gradsync_reducer_test(errors)
