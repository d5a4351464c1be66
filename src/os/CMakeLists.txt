target_sources(gradsync_objects PRIVATE
  ancestors.c cpu.c credentials.c event_count.c fd.c interface.c loader.c pages.c shared_file.c system.c tcp.c)
