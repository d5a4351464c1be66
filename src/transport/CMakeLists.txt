target_sources(gradsync_objects PRIVATE arena.c frame.c interface.c mpi_library.c mpi_link.c mpi_port.c
                                        shared_file.c shm.c tcp.c windows.c)
