find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
target_include_directories(gradsync_objects SYSTEM PUBLIC ${DLPACK_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})

target_sources(gradsync_objects PRIVATE agree.c bucket.c checkpoint.c config.c digest.c flight.c host_vector.c
                                        pass.c plan.c reducer.c slab.c space_device.c space_host.c state.c
                                        stats.c steps.c trace.c tuner.c view.c)
