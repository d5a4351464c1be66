target_sources(gradsync_objects PRIVATE backend.c checkpoint.c file.c norm.c optimizer.c outcome.c partial.c sync.c)
