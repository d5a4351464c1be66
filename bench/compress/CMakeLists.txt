add_executable(bench_compress_sync sync.c)
target_link_libraries(bench_compress_sync PRIVATE gradsync::gradsync m)
