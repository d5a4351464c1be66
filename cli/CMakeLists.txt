# The program holds its own copy of the library, so it runs from anywhere, and `doctor` can see inside.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(gradsync_program ${sources})
add_executable(gradsync::program ALIAS gradsync_program)
set_target_properties(gradsync_program PROPERTIES OUTPUT_NAME gradsync
                                                  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(gradsync_program PRIVATE gradsync_objects util)
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/devices.c)
  target_compile_definitions(gradsync_program PRIVATE HAVE_DEVICES)
endif()
