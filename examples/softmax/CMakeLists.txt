add_executable(softmax main.c)
target_link_libraries(softmax PRIVATE examples_common)
gradsync_embed(softmax softmax.kernel)
