# bench/reducer/compare compiles these itself, against the installed library and against each MPI.
add_library(bench_resnet50 STATIC resnet50.c ours.c)
target_link_libraries(bench_resnet50 PUBLIC gradsync::gradsync)
foreach(program sync overlap)
  add_executable(bench_reducer_${program} ${program}.c)
  target_link_libraries(bench_reducer_${program} PRIVATE bench_resnet50)
endforeach()
add_library(bench_reducer_sync_mpi OBJECT sync_mpi.c)
