find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  message(FATAL_ERROR "xxhash.h is missing: install libxxhash-dev (Debian, Ubuntu) or xxhash-devel (Fedora)")
endif()
target_include_directories(gradsync_objects SYSTEM PUBLIC ${XXHASH_INCLUDE_DIR})

target_sources(gradsync_objects PRIVATE
  backoff.c cache.c call.c clock.c copy.c deadline.c error.c hash.c log.c settings.c settings_table.c
  sized.c thread.c types.c)
