target_sources(gradsync_objects PRIVATE compression.c host_source.c residual.c topk.c)
