target_sources(gradsync_objects PRIVATE agreement.c blocks.c compression.c compressor.c host_source.c pipeline.c
                                        residual.c sparse.c topk.c tuner.c)

gradsync_embed(gradsync_objects device.kernel)
target_sources(gradsync_objects PRIVATE device.c device_kernels.c device_topk.c)
