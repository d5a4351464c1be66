# The launchers are not built with sanitizers, and what they load cannot be mixed with them.
if(GRADSYNC_SANITIZE)
  return()
endif()

foreach(program sum survive)
  add_executable(launched_${program} ${program}.c)
  set_target_properties(launched_${program} PROPERTIES OUTPUT_NAME ${program})
  target_link_libraries(launched_${program} PRIVATE gradsync::gradsync)
endforeach()

include(../support/shell.cmake)
gradsync_shell_test(mpirun ENVIRONMENT LIBRARY_DIR=$<TARGET_FILE_DIR:gradsync>)
gradsync_shell_test(slurm)
gradsync_shell_test(torchrun LABELS needs-python)
gradsync_shell_test(python LABELS needs-python)
