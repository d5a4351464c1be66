add_executable(bench_scaling scaling.c workloads.c)
target_link_libraries(bench_scaling PRIVATE gradsync::gradsync)
