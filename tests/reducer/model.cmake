include_guard(GLOBAL)

add_library(reducer_model STATIC EXCLUDE_FROM_ALL ${CMAKE_CURRENT_LIST_DIR}/model.c)
target_link_libraries(reducer_model PUBLIC gradsync_testing)

# gradsync_test, with the tensors and the reference of model.h.
function(gradsync_reducer_test name)
  gradsync_test(${name} ${ARGN})
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  target_link_libraries(test_${folder}_${name} PRIVATE reducer_model)
endfunction()
