# Adds every folder below the current one that has a CMakeLists.txt.
file(GLOB subfolder_lists CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/*/CMakeLists.txt)
foreach(subfolder_list ${subfolder_lists})
  get_filename_component(subfolder ${subfolder_list} DIRECTORY)
  add_subdirectory(${subfolder})
endforeach()
