/* The arena holds the buffers of gsync_alloc, which other ranks of the host can use zero-copy. All of a
 * process's buffers are ranges of one sparse shared file, so a peer needs one descriptor to reach any of
 * them. A range is never reused, so a peer's stale mapping does no harm. */
#ifndef MEMORY_ARENA_H
#define MEMORY_ARENA_H

#include "os/shared_file.h"

/* A location tells a peer where to find a buffer. */
struct arena_location {
    uint64_t range;  /* where its allocation starts in the file */
    uint64_t length; /* of the allocation; 0 if the buffer is not in the arena */
    uint64_t offset; /* of the buffer within it */
    char *address;   /* in its own process */
};

/* The file lives while it is retained or holds an allocation. */
gsync_status arena_retain(struct shared_file **file);
void arena_release(void);

gsync_status arena_alloc(size_t bytes, void **buffer);

/* Ignores what this process did not allocate. */
void arena_free(void *buffer);

struct arena_location arena_locate(const void *buffer, size_t bytes);

/* Replaces the pages of a buffer with private copies, so that a peer which still has it mapped cannot change
 * it. The whole allocation counts as ordinary memory from then on, and arena_locate no longer finds it. */
gsync_status arena_detach(void *buffer, size_t bytes);

/* Returns how many times arena_detach has run. It takes no lock. */
uint64_t arena_detachments(void);

#endif
