target_sources(gradsync_objects PRIVATE blocks.c compression.c engine.c host_operand.c host_residual.c pipeline.c
                                        sparse.c topk.c tuner.c)

gradsync_embed(gradsync_objects device.kernel)
target_sources(gradsync_objects PRIVATE device.c device_kernels.c device_topk.c)
