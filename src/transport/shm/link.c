#include "transport/shm/link.h"

#include <stdlib.h>

#include "base/copy.h"
#include "base/error.h"

struct shm_link {
    struct link link;
    struct shm_ring *rings[2]; /* by direction */
    size_t capacity;
    struct event_count *peer_event_count;
};

static ssize_t shm_move(struct link *link, enum direction direction, const struct iovec *parts, int count) {
    struct shm_link *shm = (struct shm_link *)link;
    struct shm_ring *ring = shm->rings[direction];
    bool writing = direction == OUTGOING;
    _Atomic uint64_t *mine = writing ? &ring->written : &ring->read;
    _Atomic uint64_t *theirs = writing ? &ring->read : &ring->written;

    uint64_t first = atomic_load_explicit(mine, memory_order_relaxed), at = first;
    /* Pairs with the peer's release below. */
    uint64_t end = atomic_load_explicit(theirs, memory_order_acquire) + (writing ? shm->capacity : 0);
    /* A quarter at a time, so that the two sides copy at once. */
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
    event_count_notify(shm->peer_event_count);
    return (ssize_t)(at - first);
}

static void shm_close(struct link *link) { free(link); }

static const struct link_ops SHM = {.move = shm_move, .close = shm_close, .notifies_event_count = true};

gsync_status shm_link_create(struct shm_ring *outgoing, struct shm_ring *incoming, size_t capacity,
                             struct event_count *peer_event_count, struct link **link) {
    struct shm_link *shm = malloc(sizeof *shm);
    if (!shm) return FAIL_MEMORY("a shared-memory link");
    *shm =
        (struct shm_link){{&SHM}, {[OUTGOING] = outgoing, [INCOMING] = incoming}, capacity, peer_event_count};
    *link = &shm->link;
    return GSYNC_OK;
}
