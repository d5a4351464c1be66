/* The shared-memory transport. A link is two rings in the host's segment, one for each direction. A rank's
 * link to itself is one ring in private memory, whatever transport the group uses. */
#include <stdlib.h>

#include "base/copy.h"
#include "transport/shm/segment.h"

enum { SELF_RING_BYTES = 64 << 10 };

struct shm_link {
    struct link link;
    struct shm_ring *rings[2];            /* by direction */
    size_t capacity;                      /* of each ring, a power of two */
    struct event_count *peer_event_count; /* NULL to this rank itself, where one thread moves both ends */
};

static ssize_t shm_move(struct link *link, enum direction direction, const struct iovec *parts, int count) {
    struct shm_link *shm = (struct shm_link *)link;
    struct shm_ring *ring = shm->rings[direction];
    bool writing = direction == OUTGOING;
    _Atomic uint64_t *mine = writing ? &ring->written : &ring->read;
    _Atomic uint64_t *theirs = writing ? &ring->read : &ring->written;

    uint64_t first = atomic_load_explicit(mine, memory_order_relaxed), at = first;
    /* This acquire pairs with the peer's release below. */
    uint64_t end = atomic_load_explicit(theirs, memory_order_acquire) + (writing ? shm->capacity : 0);
    /* A call moves at most a quarter of the ring, so that the two sides copy at the same time. */
    end = min_size(end, first + shm->capacity / 4);

    for (int i = 0; i < count && at < end; i++) {
        char *user = parts[i].iov_base;
        for (size_t left = parts[i].iov_len; left > 0 && at < end;) {
            size_t offset = at & (shm->capacity - 1);
            size_t bytes = min_size(min_size(left, end - at), shm->capacity - offset);
            if (writing) copy_bytes(ring->bytes + offset, user, bytes);
            else copy_bytes(user, ring->bytes + offset, bytes);
            user += bytes, at += bytes, left -= bytes;
        }
    }
    if (at == first) return 0;
    atomic_store_explicit(mine, at, memory_order_release);
    if (shm->peer_event_count) event_count_notify(shm->peer_event_count);
    return (ssize_t)(at - first);
}

static void shm_close(struct link *link) { free(link); }

static gsync_status shm_connect(const struct transport_context *context, const struct link_request *request,
                                struct link *links[2]) {
    /* The ring of a link to this rank itself follows the link, in the same allocation. */
    bool to_self = request->peer == context->rank;
    size_t link_bytes = round_up(sizeof(struct shm_link), alignof(struct shm_ring));
    size_t ring_bytes = to_self ? sizeof(struct shm_ring) + SELF_RING_BYTES : 0;
    struct shm_link *shm = aligned_alloc(alignof(struct shm_ring), link_bytes + ring_bytes);
    if (!shm) return FAIL_MEMORY(to_self ? "messages to this rank itself" : "a shared-memory link");
    if (to_self) {
        struct shm_ring *ring = memset((char *)shm + link_bytes, 0, sizeof *ring);
        *shm = (struct shm_link){{&SHM_TRANSPORT}, {ring, ring}, SELF_RING_BYTES, NULL};
    } else {
        const struct shm_segment *segment = segment_of(context);
        int here = topology_local_rank(&context->topology, context->rank),
            there = topology_local_rank(&context->topology, request->peer);
        *shm = (struct shm_link){{&SHM_TRANSPORT}, .capacity = segment->ring_bytes};
        shm->rings[OUTGOING] = segment_ring(segment, request->channel, here, there);
        shm->rings[INCOMING] = segment_ring(segment, request->channel, there, here);
        shm->peer_event_count = &segment_event_counts(segment, there)[request->channel];
    }
    links[OUTGOING] = links[INCOMING] = &shm->link;
    return GSYNC_OK;
}

static bool shm_can_reach(const struct transport_context *context, int peer) {
    const int *host = context->topology.host;
    return peer == context->rank || (segment_of(context) && host[peer] == host[context->rank]);
}

const struct transport SHM_TRANSPORT = {"shm",
                                        GSYNC_TRANSPORT_SHM,
                                        segment_open,
                                        segment_close,
                                        shm_can_reach,
                                        shm_connect,
                                        shm_close,
                                        shm_move,
                                        .notifies_event_count = true,
                                        .skips_checksums = true};
