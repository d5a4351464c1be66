target_sources(gradsync_objects PRIVATE
  cpu.c event_count.c fd.c interface.c loader.c shared_file.c)
