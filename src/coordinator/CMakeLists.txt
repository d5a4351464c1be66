gradsync_embed(gradsync_objects builtin.kernel)
target_sources(gradsync_objects PRIVATE array.c assign.c builtin.c builtin_kernels.c coordinator.c execute.c memory.c
                                        share.c task.c)
