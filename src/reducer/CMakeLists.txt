find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
target_include_directories(gradsync_objects SYSTEM PUBLIC ${DLPACK_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})

target_sources(gradsync_objects PRIVATE agree.c bucket.c checkpoint.c config.c digest.c flight.c host_vector.c
                                        pass.c plan.c reducer.c space_host.c state.c stats.c steps.c trace.c
                                        tuner.c view.c)

file(GLOB device_sources CONFIGURE_DEPENDS space_device*.c)
if(device_sources)
  target_sources(gradsync_objects PRIVATE ${device_sources})
  target_compile_definitions(gradsync_objects PRIVATE HAVE_SPACE_DEVICE)
endif()
