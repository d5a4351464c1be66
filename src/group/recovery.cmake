target_sources(gradsync_objects PRIVATE recovery.c recovery_state.c)
