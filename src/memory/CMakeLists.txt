target_sources(gradsync_objects PRIVATE
  arena.c peer_mapping.c)
