/* A link over two rings in shared memory. */
#ifndef TRANSPORT_SHM_LINK_H
#define TRANSPORT_SHM_LINK_H

#include <stdalign.h>

#include "base/types.h"
#include "os/event_count.h"
#include "transport/link.h"

/* One writer and one reader. Zeroed memory is an empty ring. */
struct shm_ring {
    alignas(2 * CACHE_LINE) _Atomic uint64_t written;
    alignas(2 * CACHE_LINE) _Atomic uint64_t read;
    alignas(2 * CACHE_LINE) char bytes[];
};

/* `capacity`, the bytes of each ring, is a power of two. The memory outlives the link. */
gsync_status shm_link_create(struct shm_ring *outgoing, struct shm_ring *incoming, size_t capacity,
                             struct event_count *peer_event_count, struct link **link);

#endif
