add_executable(multi_gpu main.c)
target_link_libraries(multi_gpu PRIVATE examples_common)
gradsync_embed(multi_gpu multi_gpu.kernel)
