target_sources(gradsync_objects PRIVATE call.c clock.c cpu.c error.c fd.c log.c settings.c settings_table.c
                                        sized.c thread.c types.c)
