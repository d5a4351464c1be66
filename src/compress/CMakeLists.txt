target_sources(gradsync_objects PRIVATE agreement.c blocks.c compression.c compressor.c host_source.c pipeline.c
                                        residual.c sparse.c topk.c tuner.c)
