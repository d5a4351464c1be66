target_sources(gradsync_objects PRIVATE arena.c frame.c shared_file.c shm.c tcp.c windows.c)
