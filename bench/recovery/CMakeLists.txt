add_executable(bench_recovery recovery.c)
target_link_libraries(bench_recovery PRIVATE gradsync::gradsync)
