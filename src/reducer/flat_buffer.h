/* All buckets of a plan, on each device of a space. */
#ifndef REDUCER_FLAT_BUFFER_H
#define REDUCER_FLAT_BUFFER_H

#include "reducer/backend/backend.h"

struct slab {
    gsync_memory on[SPACE_DEVICES_MAX];
    size_t bytes;
};

/* Replaces a slab that has less than `bytes` with a zeroed one. A failure changes nothing. */
gsync_status slab_reserve(struct space *space, size_t bytes, struct slab *slab);
void slab_release(struct space *space, struct slab *slab);

/* Its first `bytes`, on the caller's lane. */
gsync_status slab_zero(struct space *space, const struct slab *slab, size_t bytes);

#endif
