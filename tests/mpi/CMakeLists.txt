include(../support/shell.cmake)
if(GRADSYNC_SANITIZE)
  set(unbuilt EXCLUDE_FROM_ALL) # MPI itself leaks
endif()

add_executable(mpi_unaware ${unbuilt} unaware.c)
target_link_libraries(mpi_unaware PRIVATE gradsync_testing)

# One suite for each MPI. Another build of either is tested by setting PKG_CONFIG_PATH and MPIRUN_name.
foreach(pair "openmpi;ompi-c" "mpich;mpich")
  list(GET pair 0 mpi)
  list(GET pair 1 module)
  find_program(MPIRUN_${mpi} mpirun.${mpi})
  pkg_check_modules(MPI_${mpi} QUIET IMPORTED_TARGET ${module})
  if(MPI_${mpi}_FOUND)
    add_executable(mpi_aware_${mpi} ${unbuilt} aware.c)
    target_link_libraries(mpi_aware_${mpi} PRIVATE gradsync_testing PkgConfig::MPI_${mpi})
  endif()
  add_test(NAME mpi.${mpi} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/test_mpi.sh ${mpi} ${MPIRUN_${mpi}})
  set_tests_properties(mpi.${mpi} PROPERTIES LABELS release-only TIMEOUT 600 SKIP_RETURN_CODE 77
                       ENVIRONMENT "SOURCE_DIR=${PROJECT_SOURCE_DIR};BUILD_DIR=${PROJECT_BINARY_DIR}")
endforeach()

if(MPI_mpich_FOUND)
  add_library(mpi_renamed MODULE ${unbuilt} renamed.c)
  target_link_options(mpi_renamed PRIVATE LINKER:--no-as-needed)
  target_link_libraries(mpi_renamed PRIVATE PkgConfig::MPI_mpich)
endif()
