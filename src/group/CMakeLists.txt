target_sources(gradsync_objects PRIVATE arguments.c collectives.c config.c derive.c group.c index.c messages.c
                                        mpi.c queue.c recovery.c recovery_state.c request.c send.c worker.c)
